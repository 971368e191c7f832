"""From files, however they were saved, to JSON objects that know where they stood."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from deployments.startup.text_files import read_text

logger = logging.getLogger(__name__)

_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Files that were joined keep their byte order marks, and a crash can leave zeros.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\0]*")


class TraceError(ValueError):
    """An input that cannot be used. The message says where and why."""


def respell(data: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Give `names` their usual spelling, where `data` has them as `Hash_IDs` or `hashIds`."""
    usual = {name.replace("_", ""): name for name in names}
    return {usual.get(re.sub(r"[\s_-]", "", key).lower(), key): data[key] for key in data}


class Record(BaseModel):
    """A JSON object in which null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        names = [field.alias or name for name, field in cls.model_fields.items()]
        return {key: value for key, value in respell(data, names).items() if value is not None}


AnyRecord = TypeVar("AnyRecord", bound=Record)


@dataclass(frozen=True)
class Row:
    place: str
    data: dict[str, Any]

    def has(self, name: str) -> bool:
        return name in respell(self.data, [name])

    def error(self, reason: str) -> TraceError:
        return TraceError(f"{self.place}: {reason}")

    def parse(self, kind: type[AnyRecord]) -> AnyRecord:
        try:
            return kind.model_validate(self.data)
        except ValidationError as error:
            fault = error.errors()[0]
            field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in fault["loc"])
            reason = fault["msg"].removeprefix("Value error, ")
            raise self.error(f"{field[1:]}: {reason}" if field else reason) from None


def read_rows(path: Path) -> list[Row]:
    """Read at least one row from a file, or from the JSON files of a folder in order of name."""
    try:
        files = sorted(filter(_is_json_file, path.iterdir())) if path.is_dir() else [path]
        rows = [row for file in files for row in _split(file, _read_text(file))]
    except OSError as error:
        raise TraceError(f"{error.filename or path}: {error.strerror}") from None
    if not files:
        raise TraceError(f"{path}: the folder has no .json or .jsonl files")
    if not rows:
        raise TraceError(f"{path}: there are no requests in it")
    return rows


def _is_json_file(path: Path) -> bool:
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(_SUFFIXES) and not name.startswith(".") and not path.is_dir()


def _read_text(file: Path) -> str:
    try:
        return read_text(file)
    except ValueError as error:
        raise TraceError(str(error)) from None


def _split(file: Path, text: str) -> Iterator[Row]:
    """Yield the objects of JSON Lines, of an array, or of indented documents."""
    decode = json.JSONDecoder().raw_decode
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        place = f"{file}, line {line}"
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            if _is_cut_short(text[start:]):
                logger.warning("%s: skipped the last line, which is cut short", place)
                return
            # A row that is left open fails only on the next line, which is not to blame.
            is_indented = text[start:].partition("\n")[0].strip() in ("{", "[")
            line = error.lineno if is_indented else line
            raise TraceError(f"{file}, line {line}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise TraceError(f"{place}: a number is too long, or nesting too deep") from None
        if isinstance(value, list):
            yield from (_row(f"{place}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield _row(place, value)


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise TraceError(f"{place}: expected a JSON object")
    return Row(place, value)


def _is_cut_short(rest: str) -> bool:
    """Tell whether this is what a recorder leaves when it dies in the middle of a request's row."""
    if "\n" in rest or not rest.startswith("{"):
        return False
    try:
        start = from_json(rest.rstrip("\0"), allow_partial=True)
    except ValueError:
        return False
    is_whole_conversation = "requests" in start or "messages" in start
    return not is_whole_conversation and not rest.rstrip().endswith("}")
