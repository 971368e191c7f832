"""Schemas as pydantic, zod and MCP servers write them."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pytest
from pydantic import UUID4, BaseModel, Field, SecretStr

from deployments.api.errors import ApiError
from tests.deployments.api.chat.models import ASK, hermes, schema_format, tool

TEXT = {"type": "string"}


def holding(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


def allowed(smol, schema, values, strict):
    """Say for each value whether it may be a response, which is the same as being an argument."""
    answer = smol.planner.grammar_for(schema_format(holding(schema), strict))
    call = smol.plan(ASK, [tool("f", holding(schema), strict=strict)], "required").grammar
    verdicts = [smol.allows(answer, json.dumps({"v": value})) for value in values]
    assert verdicts == [smol.allows(call, hermes("f", {"v": value})) for value in values]
    return verdicts


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "object", "propertyNames": TEXT, "additionalProperties": TEXT},
            {"a": ""},
            {"a": 1},
        ),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"anyOf": [{"not": {}}, TEXT]}, "a", 1),
        (TEXT | {"pattern": "^[a-z]+$"}, "a", "A"),
        ({"const": {"pattern": "(?!a)"}}, {"pattern": "(?!a)"}, {}),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_what_can_be_enforced_is(smol, schema, good, bad, strict):
    assert allowed(smol, schema, [good, bad], strict) == [True, False]


@pytest.mark.parametrize(
    ("schema", "good"),
    [
        *[(TEXT | {"pattern": p}, "aa") for p in (r"^(?!\.)[a-z.]+$", r"^(a)\1$", r"\baa\b")],
        ({"type": "array", "items": {"anyOf": [TEXT | {"pattern": "(?<=a)"}]}}, ["ab"]),
        (
            {
                "type": "object",
                "patternProperties": {"^(?!x)": TEXT},
                "additionalProperties": False,
            },
            {"a": "b"},
        ),
        (TEXT | {"format": "cuid"}, "c1"),
        ({"type": "array", "uniqueItems": True}, [1]),
    ],
)
def test_what_cannot_be_is_skipped_alone_unless_strict(smol, schema, good):
    assert allowed(smol, schema, [good, 5], strict=False) == [True, False]
    with pytest.raises(ApiError, match="cannot be enforced"):
        allowed(smol, schema, [], strict=True)


def test_a_pydantic_model_with_awkward_types_compiles(smol):
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]

    class Order(BaseModel):
        id: UUID4
        price: Decimal
        tags: set[str]
        file: Path
        key: SecretStr
        counts: dict[Literal["a", "b"], int]
        pet: Cat | Dog = Field(discriminator="kind")

    grammar = smol.planner.grammar_for(schema_format(Order.model_json_schema(), strict=False))
    order = {"id": "1", "price": "1.5", "tags": ["a"], "file": "f", "key": "k", "counts": {"a": 1}}
    assert smol.allows(grammar, json.dumps(order | {"pet": {"kind": "dog"}}))
    assert not smol.allows(grammar, json.dumps(order | {"pet": {"kind": "cow"}}))
