"""From a client's JSON schema to one term of a Lark grammar."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from deployments.api.errors import ApiError

MAX_SCHEMA_CHARS = 100_000
MAX_SCHEMA_DEPTH = 64
MAX_REFERENCES = 256

# llguidance 1.7 repeats a `whitespace_pattern` without end, so the only white space allowed is
# in the separators. They are regular expressions.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_term(schema: Any, param: str, lenient: bool = False) -> str:
    """Return Lark for JSON that fits `schema`. `lenient` skips what llguidance cannot enforce."""
    if not isinstance(schema, dict):
        raise ApiError("A schema must be a JSON object.", param)
    references = set(_references(schema, param, depth=1))
    if len(references) > MAX_REFERENCES:
        raise ApiError(f"The schema refers to more than {MAX_REFERENCES} definitions.", param)
    # llguidance reads its options from the root alone, so these replace any of the client's.
    options = {**_LAYOUT, "lenient": lenient, "coerce_one_of": lenient}
    try:
        # One line of ASCII that is one JSON value, so nothing in it can be read as Lark.
        text = json.dumps({**schema, "x-guidance": options}, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise ApiError("The schema holds a number that is not finite.", param) from None
    check_size(text, param)
    if not _can_end(schema, references):
        raise ApiError("Unsatisfiable schema: it must contain itself without end.", param)
    return f"%json {text}"


def check_size(text: str, param: str) -> None:
    if len(text) > MAX_SCHEMA_CHARS:
        raise ApiError(f"Too large: the limit is {MAX_SCHEMA_CHARS} characters of schema.", param)


def _references(node: Any, param: str, depth: int) -> Iterator[str]:
    if depth > MAX_SCHEMA_DEPTH:
        raise ApiError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param)
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        if not reference.startswith("#"):
            raise ApiError(f"$ref {reference[:100]!r} points outside the schema.", param)
        yield reference
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict | list):
            yield from _references(child, param, depth + 1)


def _can_end(schema: dict[str, Any], references: set[str]) -> bool:
    """Look for recursion with no way out, which llguidance accepts and then follows for ever."""
    endless = {reference: _resolve(schema, reference) for reference in references}
    while ending := [name for name, target in endless.items() if not _needs(target, endless)]:
        for name in ending:
            del endless[name]
    return not _needs(schema, endless)


def _needs(schema: Any, references: dict[str, Any]) -> bool:
    """Whether every value of `schema` contains a value of one of `references`."""
    if not isinstance(schema, dict):
        return False
    if isinstance(reference := schema.get("$ref"), str) and reference in references:
        return True
    for keyword in ("anyOf", "oneOf"):
        choices = _listed(schema.get(keyword))
        if choices and all(_needs(choice, references) for choice in choices):
            return True
    parts = _listed(schema.get("allOf"))
    if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
        parts.append(schema.get("items"))
    if schema.get("type") == "object" and isinstance(fields := schema.get("properties"), dict):
        required = {name for name in _listed(schema.get("required")) if isinstance(name, str)}
        parts += [fields.get(name) for name in required]
    return any(_needs(part, references) for part in parts)


def _resolve(schema: Any, reference: str) -> Any:
    """Follow a JSON pointer through objects. Any other reference is left to llguidance."""
    anchor, *keys = unquote(reference).split("/")
    for key in keys:
        key = key.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if anchor == "#" else None


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else []
