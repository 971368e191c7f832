"""Reads arguments that are written one by one, and emits them as a JSON object.

Most such formats do not say whether `7` is a number or a string. The tool's schema does.
"""

import re
from collections.abc import Collection, Sequence
from itertools import islice, product
from typing import Any

from deployments.api.chat.replies.cursor import Cursor, Emit, Reading
from deployments.api.chat.replies.format import PairForm, Pairs
from deployments.api.chat.replies.markup import KEY, SLOTS, leading_space, trailing_space
from deployments.api.chat.replies.values import escaped, read_value, to_json
from deployments.api.chat.schema_types import argument_types

_ODD_KEY = re.compile(rf"(?=.*[^\w$@.-])[^\n{SLOTS}]{{1,256}}")
_MAX_ODD_KEYS = 32
_TYPE_BY_INITIAL = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


class PairReader:
    def __init__(
        self, cursor: Cursor, emit: Emit, pairs: Pairs, endings: Sequence[str], schema: Any
    ) -> None:
        self._cursor, self._emit, self._pairs, self._endings = cursor, emit, pairs, endings
        self._schema = schema
        self._forms = sorted(pairs.forms, key=lambda form: -len(form.before))
        # A key such as `dc:title` can be told from markup only because it is declared.
        declared = schema.get("properties") if isinstance(schema, dict) else None
        keys = declared if isinstance(declared, dict) else ()
        self._odd_keys = list(islice(filter(_ODD_KEY.fullmatch, keys), _MAX_ODD_KEYS))

    def read(self) -> Reading[bool]:
        """Read up to the call's tail, and return whether all was well."""
        cursor, comma = self._cursor, ""
        self._emit("{")
        while not (yield from cursor.look_ahead(self._ending(may_be_cut=False))):
            start = cursor.at
            if not (opened := (yield from self._open_pair(is_first=not comma))):
                cursor.at = start
                if (yield from cursor.look_ahead(self._ending(may_be_cut=True))):
                    break
                return False
            form, key = opened
            self._emit(f'{comma}"{escaped(key)}": ')
            comma = ", "
            is_ambiguous = "string" in form.types and len(form.types) > 1
            types, listed = argument_types(self._schema, key) if is_ambiguous else (form.types, ())
            yield from cursor.skip_exactly(trailing_space(form.before))
            if not (yield from self._read_value(form.after.replace(KEY, key), types, listed)):
                return False
        self._emit("}")
        return True

    def _ending(self, may_be_cut: bool) -> Reading[bool]:
        for tail in self._endings:
            if may_be_cut and (yield from self._cursor.skip_unless_cut(tail)):
                return True
            if tail.strip() and (yield from self._cursor.skip(tail)):
                return True
        return False

    def _open_pair(self, is_first: bool) -> Reading[tuple[PairForm, str] | None]:
        if is_first or (yield from self._cursor.skip(self._pairs.separator)):
            for key, form in product([*self._odd_keys, KEY], self._forms):
                if found := (yield from self._cursor.skip(form.before.replace(KEY, key))):
                    return form, found["key"] if key == KEY else key
        return None

    def _read_value(
        self, after: str, types: frozenset[str], listed: Collection[str]
    ) -> Reading[bool]:
        """`listed` are strings that the schema names, even if they look like other values."""
        cursor, emit = self._cursor, self._emit
        is_nested = (yield from cursor.peek()) in ("{", "[")
        if self._pairs.escapes or ("string" not in types and (is_nested or not after.strip())):
            is_valid = yield from read_value(cursor, emit, self._pairs.quote)
            return is_valid and bool((yield from cursor.skip(after)))
        if types == {"string", "null"}:
            for word in ("null", "None"):
                if word not in listed and (yield from self._close_value(f"{word} {after}")):
                    emit("null")
                    return True
        if types <= {"string", "null"} and "string" in types:
            emit('"')
            closed = yield from self._read_text(after, lambda text: emit(escaped(text)))
            emit('"' * closed)
            return closed
        parts: list[str] = []
        if closed := (yield from self._read_text(after, parts.append)):
            text = "".join(parts)
            emit(f'"{escaped(text)}"' if text in listed else _typed(text, types))
        return closed

    def _read_text(self, after: str, emit: Emit) -> Reading[bool]:
        following = [self._pairs.separator + self._forms[0].before, *self._endings]
        closed, space = yield from self._cursor.emit_until(
            [after + markup for markup in following], lambda: self._close_value(after), emit
        )
        emit(space.removesuffix(leading_space(after + following[0])) if closed else space)
        return closed

    def _close_value(self, after: str) -> Reading[bool]:
        """Text is not escaped, so its closing markup counts only where the call goes on from it."""
        cursor, start = self._cursor, self._cursor.at
        if (yield from cursor.skip(after)) and (
            (yield from cursor.look_ahead(self._ending(may_be_cut=True)))
            or (yield from cursor.look_ahead(self._open_pair(is_first=False)))
        ):
            return True
        cursor.at = start
        return False


def _typed(text: str, types: frozenset[str]) -> str:
    """Return the JSON of a text that may mean a string or something else."""
    if (value := to_json(text)) is not None:
        kind = _TYPE_BY_INITIAL.get(value[0], "number")
        if "string" not in types or (kind != "string" and kind in types):
            return value
    return f'"{escaped(text)}"'
