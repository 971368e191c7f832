"""Rewrites the keywords of a JSON schema that llguidance would refuse, where that is allowed."""

import json
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from deployments.api.admission import checkpoint

# Generators write these, and they rule nothing out.
_VACUOUS: dict[str, tuple[object, ...]] = {
    "propertyNames": ({"type": "string"}, {}, True),
    "uniqueItems": (False,),
}
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("anyOf", "oneOf", "allOf"),
}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def adapt(schema: Any, lenient: bool) -> Any:
    """Drop what means nothing, and with `lenient` the patterns that cannot be enforced.

    llguidance skips other keywords by itself when it is lenient.
    """
    if isinstance(schema, list):
        return [adapt(each, lenient) for each in schema]
    if not isinstance(schema, dict):
        return schema
    adapted = {key: value for key, value in schema.items() if value not in _VACUOUS.get(key, ())}
    if lenient and not _can_enforce(adapted.get("pattern", "")):
        del adapted["pattern"]
    by_pattern = adapted.get("patternProperties")
    if lenient and isinstance(by_pattern, dict) and not all(map(_can_enforce, by_pattern)):
        del adapted["patternProperties"]
        adapted.pop("additionalProperties", None)  # It would now forbid those names.
    for key, value in adapted.items():
        if key in _HOLD_SCHEMAS:
            adapted[key] = adapt(value, lenient)
        elif key in _NAME_SCHEMAS and isinstance(value, dict):
            adapted[key] = {name: adapt(each, lenient) for name, each in value.items()}
    if isinstance(forms := adapted.get("anyOf"), list):  # zod writes "undefined" as `not: {}`.
        adapted["anyOf"] = [False if form == {"not": {}} else form for form in forms]
    return adapted


def _can_enforce(pattern: object) -> bool:
    """Look-ahead, back references and word boundaries are among what cannot be."""
    return not pattern or not isinstance(pattern, str) or _compiles(pattern)


@lru_cache(maxsize=256)
def _compiles(pattern: str) -> bool:
    checkpoint()
    schema = json.dumps({"type": "string", "pattern": pattern})
    return not LLMatcher.validate_grammar(f"start: %json {schema}")
