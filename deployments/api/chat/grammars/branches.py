"""Takes a JSON schema apart, for formats in which its values are not written as JSON."""

from collections.abc import Iterator
from typing import Any

from deployments.api.admission import checkpoint
from deployments.api.chat.schema_types import ANY_TYPE, own_types, resolve, type_of
from deployments.api.errors import ApiError

Schema = dict[str, Any]

_MAX_STEPS = 2048  # for one value; combinations multiply
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$id", "$comment"}


def branches(schema: Any, root: Schema, lenient: bool) -> Iterator[tuple[str, Schema]]:
    """Yield schemas that have one type each and no combination at their top, with that type."""
    pending = [schema]
    for _ in range(_MAX_STEPS):
        checkpoint()
        if not pending:
            return
        if (part := pending.pop()) is False:
            continue
        part = dict(part) if isinstance(part, dict) else {}
        if isinstance(part.get("$ref"), str):
            pending.append(_merged(part, resolve(root, part.pop("$ref")), lenient))
        elif others := part.pop("allOf", None):
            rest = part | {"allOf": others[1:]} if others[1:] else part
            pending.append(_merged(rest, others[0], lenient))
        elif options := part.pop("anyOf", None) or part.pop("oneOf", None):
            pending += [_merged(part, option, lenient) for option in reversed(options)]
        else:
            yield from ((kind, _only(part, kind)) for kind in sorted(own_types(part) or ANY_TYPE))
    raise ApiError("The schema has too many combinations for this model's format.", "tools")


def standalone(schema: Schema, root: Schema) -> Schema:
    """Return a part of `root` together with all that it refers to."""
    names: dict[str, str] = {}

    def copy(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(copy, node))
        if not isinstance(node, dict):
            return node
        copied = {key: copy(value) for key, value in node.items()}
        if isinstance(reference := node.get("$ref"), str):
            copied["$ref"] = f"#/$defs/{names.setdefault(reference, f'd{len(names)}')}"
        return copied

    copied, definitions = copy(_bare(schema)), dict[str, Any]()
    while missing := [reference for reference, name in names.items() if name not in definitions]:
        definitions |= {names[each]: copy(_bare(resolve(root, each))) for each in missing}
    return {**copied, "$defs": definitions} if definitions else {**copied}


def _bare(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    dropped = {*_ANNOTATIONS, "$defs", "definitions"}
    return {key: value for key, value in schema.items() if key not in dropped}


def _merged(first: Any, second: Any, lenient: bool) -> Any:
    """Return a schema for what fits both."""
    if first is False or second is False:
        return False
    first, second = (_bare(each) if isinstance(each, dict) else {} for each in (first, second))
    if own_types(first) and own_types(second) and not own_types(first) & own_types(second):
        return False
    merged = first | second
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if key in ("required", "allOf"):
            merged[key] = [*ours, *theirs]
        elif key == "properties":
            both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            merged[key] = ours | theirs | both
        elif key == "type" and isinstance(ours, str) and isinstance(theirs, list):
            merged[key] = ours
        elif ours != theirs and not lenient and not (key == "type" and isinstance(theirs, str)):
            problem = f"The schema cannot be enforced: it combines two values of {key!r}."
            raise ApiError(problem, "tools")
    return merged


def _only(schema: Schema, kind: str) -> Schema:
    named = schema.get("type")
    names = named if isinstance(named, list) else [named]
    is_integer = kind == "number" and "integer" in names and "number" not in names
    narrowed = schema | {"type": "integer" if is_integer else kind}
    if isinstance(schema.get("enum"), list):
        narrowed["enum"] = [value for value in schema["enum"] if type_of(value) == kind]
    return narrowed
