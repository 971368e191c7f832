import json

import pytest

from deployments.api.chat.replies.parser import ReplyParser
from tests.deployments.api.chat.models import Model, read

NULLABLE = {"anyOf": [{"type": "string"}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '\n {"a": 1}\n', '\n {"a": 1}\n'),
        ({"type": "string"}, "a</parameter> b</function>", "a</parameter> b</function>"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a</parameter>', None]", ["a</parameter>", None]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "8006", "8006"),
        ({"$ref": "#/properties/k"}, "8006", 8006),
        (NULLABLE, "null", None),
        (NULLABLE, "null and void", "null and void"),
        (NULLABLE, "7", "7"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"enum": ["1", 5]}, "1", "1"),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, '"quoted"', '"quoted"'),
        ({"type": {"not": "a type"}, "anyOf": 3}, "[1", "[1"),
    ],
)
def test_a_value_gets_its_type_from_the_schema(model_dir, schema, text, value):
    form = Model.of_family(model_dir, "Qwen3.5").planner.template.form
    functions = {"f": {"properties": {"k": schema}, "$defs": {"zip": {"type": "string"}}}}
    reply = (
        f"<tool_call>\n<function=f>\n<parameter=k>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    _, content, [(_, arguments)] = read(ReplyParser(form, functions), reply)
    assert (content, json.loads(arguments)) == ("", {"k": value})


@pytest.mark.parametrize(
    ("family", "reply", "arguments"),
    [
        ("LFM2.5", "<|tool_call_start|>[f(k='print('a')')]<|tool_call_end|>", {"k": "print('a')"}),
        ("LFM2.5", "<|tool_call_start|>[f(k='a', dc:title=7)]", {"k": "a", "dc:title": 7}),
        ("Gemma 4", '<|tool_call>call:f{dc:title:<|"|>a<|"|>}<tool_call|>', {"dc:title": "a"}),
    ],
)
def test_brackets_in_a_string_and_signs_in_a_key_are_no_markup(model_dir, family, reply, arguments):
    form = Model.of_family(model_dir, family).planner.template.form
    _, content, [(_, found)] = read(
        ReplyParser(form, {"f": {"properties": {"dc:title": {}}}}), reply
    )
    assert (content, json.loads(found)) == ("", arguments)
