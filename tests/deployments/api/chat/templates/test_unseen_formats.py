"""Formats that no model has, to show that they are worked out and not looked up."""

import json

import pytest

from deployments.api.chat.summary import chat_warnings
from tests.deployments.api.chat.models import Model, read
from tests.families import CALLS, REASONING, START, TOOLS, written

FRAME = """\
{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}:
{%- if m.reasoning_content %}((mull {{ m.reasoning_content }} mulled)){% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{% set name, arguments = c.function.name, c.function.arguments %}CALL
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
EACH = "{% for k, v in arguments.items() %}PAIR{% endfor %}"
RAW = "{{ v if v is string else v | tojson }}"
CALL_FORMS = {
    "json": "@@run {{ name }} #{{ loop.index }} => {{ arguments | tojson }};;",
    "keys as tags": "<do><tool>{{ name }}</tool>"
    + EACH.replace("PAIR", f"<{{{{ k }}}}>{RAW}</{{{{ k }}}}>")
    + "</do>",
    "type first": '<use f="{{ name }}">'
    + EACH.replace("PAIR", f"<arg raw={{{{ v is string }}}} k='{{{{ k }}}}'>{RAW}</arg>")
    + "</use>",
    "lines of json": "```tool {{ name }}\n"
    + EACH.replace("PAIR", "- {{ k }} := {{ v | tojson }}\n")
    + "```",
    "python": "<py>{{ name }}("
    + EACH.replace("PAIR", "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}")
    + ")</py>",
}


def test_a_format_that_is_misread_gets_a_warning(model_dir):
    escaping = CALL_FORMS["keys as tags"].replace("v if v is", "v | replace('<', '&lt;') if v is")
    model = Model.with_template(model_dir, FRAME.replace("CALL", escaping))
    assert "not understood" in chat_warnings(model.planner)[0]


def test_a_template_that_shows_only_ids_gets_ids_that_hold_the_name(model_dir):
    by_id = "<go>{{ c.id }}<with>{{ arguments | tojson }}</go>"
    model = Model.with_template(model_dir, FRAME.replace("CALL", by_id))
    assert read(model.plan(START, TOOLS).parser(), "<go>functions.write_file:5<with>{}</go>")[2]
    turns = [
        {"role": "assistant", "tool_calls": [{"id": "same", "function": {"name": name}}]}
        for name in "fg"
    ]
    assert "functions.g:1" in model.plan([*START, *turns], TOOLS).text


@pytest.mark.parametrize("call_form", CALL_FORMS)
def test_a_new_format_is_read_and_enforced(model_dir, call_form):
    model = Model.with_template(model_dir, FRAME.replace("CALL", CALL_FORMS[call_form]))
    assert chat_warnings(model.planner) == []
    reply = written(model.templater, "On it.", CALLS, REASONING).removesuffix("<|im_end|>")
    reasoning, content, calls = read(model.plan(START, TOOLS).parser(), reply)
    assert (reasoning, content) == (REASONING, "On it.")
    assert [(name, json.loads(arguments)) for name, arguments in calls] == CALLS
    grammar = model.plan(START, TOOLS, "required").grammar
    assert model.allows(grammar, written(model.templater, "", CALLS, REASONING))
    assert not model.allows(grammar, written(model.templater, "", [("write_file", {})]))
