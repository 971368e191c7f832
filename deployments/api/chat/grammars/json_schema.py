"""From a client's JSON schema to one term of a Lark grammar."""

import json
from collections.abc import Iterator
from typing import Any

from deployments.api.chat.grammars.keywords import adapt
from deployments.api.chat.schema_types import resolve
from deployments.api.errors import ApiError

MAX_SCHEMA_CHARS = 100_000
MAX_SCHEMA_DEPTH = 64
# llguidance follows references by recursion, at some 4 KiB of stack a level, and an overflow
# ends the process. This many levels fit even a thread's stack of 2 MiB.
MAX_REFERENCE_DEPTH = 320
MAX_PROPERTY_NAMES = 1000  # Compiling takes more than linear time in an object's properties.

# llguidance 1.7 repeats a `whitespace_pattern` without end, so the only white space allowed is
# in the separators. They are regular expressions.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_term(schema: Any, param: str, lenient: bool = False) -> str:
    """Return Lark for JSON that fits `schema`. `lenient` skips what llguidance cannot enforce."""
    if not isinstance(schema, dict):
        raise ApiError("A schema must be a JSON object.", param)
    targets = {name: _resolve(schema, name, param) for name in _check_shape(schema, param)}
    # llguidance reads its options from the root alone, so these replace any of the client's.
    options = {**_LAYOUT, "lenient": lenient, "coerce_one_of": lenient}
    try:
        check_size(len(json.dumps(schema, allow_nan=False, separators=(",", ":"))), param)
    except ValueError:
        raise ApiError("The schema holds a number that is not finite.", param) from None
    if _depth_through([schema, *targets.values()]) > MAX_REFERENCE_DEPTH:
        message = (
            f"The definitions that hold $refs add up to more than {MAX_REFERENCE_DEPTH} levels."
        )
        raise ApiError(message, param)
    if not _can_end(schema, targets):
        raise ApiError("Unsatisfiable schema: it must contain itself without end.", param)
    # One line of ASCII that is one JSON value, so nothing in it can be read as Lark.
    text = json.dumps({**adapt(schema, lenient), "x-guidance": options}, separators=(",", ":"))
    return f"%json {text}"


def check_size(num_chars: int, param: str) -> None:
    if num_chars > MAX_SCHEMA_CHARS:
        raise ApiError(f"Too large: the limit is {MAX_SCHEMA_CHARS} characters of schema.", param)


def _check_shape(schema: dict[str, Any], param: str) -> set[str]:
    """Refuse what llguidance should never see, and return the schema's references."""
    references: set[str] = set()
    names: set[str] = set()
    id_keywords, rebased_by = {"$id"}, set()
    for count, (node, depth) in enumerate(_containers(schema, depth=1)):
        if depth > MAX_SCHEMA_DEPTH:
            raise ApiError(f"The schema is nested more than {MAX_SCHEMA_DEPTH} levels deep.", param)
        check_size(count, param)
        if not isinstance(node, dict):
            continue
        if isinstance(reference := node.get("$ref"), str):
            if not reference.startswith("#"):
                raise ApiError(f"$ref {reference[:100]!r} points outside the schema.", param)
            references.add(reference)
        if "draft-04" in str(node.get("$schema", ""))[:100]:
            id_keywords.add("id")
        if depth > 1:
            rebased_by |= {key for key in ("$id", "id") if isinstance(node.get(key), str)}
        for keyword in ("properties", "required"):
            if isinstance(listed := node.get(keyword), dict | list):
                names.update(name for name in listed if isinstance(name, str))
    if references and rebased_by & id_keywords:  # It would change what a reference points to.
        raise ApiError("A schema that uses $ref may have an $id only at its root.", param)
    if len(names) > MAX_PROPERTY_NAMES:
        raise ApiError(f"The schema has more than {MAX_PROPERTY_NAMES} property names.", param)
    return references


def _containers(node: Any, depth: int) -> Iterator[tuple[Any, int]]:
    yield node, depth
    for child in node.values() if isinstance(node, dict) else node:
        if isinstance(child, dict | list):
            yield from _containers(child, depth + 1)


def _depth_through(definitions: list[Any]) -> int:
    """Bound the depth of any path through references. It passes each definition at most once."""
    levels: dict[int, int] = {}
    for definition in definitions:
        if isinstance(definition, dict) and id(definition) not in levels:
            nodes = _containers(definition, depth=1)
            depths = [at + 1 for node, at in nodes if isinstance(node, dict) and "$ref" in node]
            levels[id(definition)] = max(depths, default=0)
    return sum(levels.get(id(definition), 0) for definition in definitions)


def _can_end(schema: dict[str, Any], targets: dict[str, Any]) -> bool:
    """Look for recursion with no way out, which llguidance accepts and then follows for ever."""
    endless = dict(targets)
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


def _resolve(schema: Any, reference: str, param: str) -> Any:
    if (target := resolve(schema, reference)) is not None:
        return target
    raise ApiError(f"$ref {reference[:100]!r} is no JSON pointer to a part of the schema.", param)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else []
