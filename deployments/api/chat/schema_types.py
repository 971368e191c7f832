"""Which types of value a JSON schema allows. The schema is a client's, and can be anything."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

# "number" stands for integers too.
ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})

_MAX_PARTS = 256  # References can go round in circles.


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
    return names.get(type(value), "number")


def own_types(schema: dict[str, Any]) -> set[str]:
    """Return the types that a schema names itself, which may be none."""
    if "const" in schema:
        return {type_of(schema["const"])}
    if isinstance(schema.get("enum"), list):
        return set(map(type_of, schema["enum"]))
    named = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    return {"number" if name == "integer" else str(name) for name in named} & ANY_TYPE


def argument_types(parameters: Any, key: str) -> tuple[frozenset[str], set[str]]:
    """Return the types that an argument may have, and the strings that are listed for it."""
    types: set[str] = set()
    listed: set[str] = set()
    for part in _parts(parameters, parameters):
        declared = part.get("properties")
        is_declared = isinstance(declared, dict) and key in declared
        schema = part["properties"][key] if is_declared else part.get("additionalProperties")
        for each in _parts(schema, parameters):
            types |= own_types(each) | ({"null"} if each.get("nullable") is True else set())
            values = each["enum"] if isinstance(each.get("enum"), list) else [each.get("const")]
            listed.update(value for value in values if isinstance(value, str))
    return frozenset(types) or ANY_TYPE, listed


def resolve(root: Any, reference: str) -> Any:
    """Return what a `$ref` points to, or None."""
    anchor, *keys = unquote(reference).split("/")
    if anchor == "#":
        with suppress(LookupError, TypeError, ValueError):
            for key in keys:
                name = key.replace("~1", "/").replace("~0", "~")
                root = root[int(name) if isinstance(root, list) else name]
            return root
    return None


def _parts(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema and all that it is put together from."""
    pending = [schema]
    for _ in range(_MAX_PARTS):
        if pending and isinstance(part := pending.pop(), dict):
            yield part
            if isinstance(reference := part.get("$ref"), str):
                pending.append(resolve(root, reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(part.get(keyword), list):
                    pending += part[keyword][:_MAX_PARTS]
        elif not pending:
            return
