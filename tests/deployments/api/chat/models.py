"""Small templates in the manner of Qwen3's and Llama 3's, over SmolLM2's vocabulary."""

import json

from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from deployments.api.chat.parser import Content, Reasoning, ToolCall
from deployments.api.chat.planner import ChatPlanner

QWEN_LIKE = """\
{% if tools %}TOOLS {{ tools | tojson }}
{% endif %}
{% for m in messages %}[{{ m.role }}]{{ '' + m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function.arguments.city }}</tool_call>{% endfor %}
{% endfor %}[assistant]
{%- if enable_thinking is false %}<think></think>{% elif open_block %}<think>{% endif %}"""

LLAMA_LIKE = """\
{% if tools is not none %}Environment: ipython {{ tools | tojson }}{% endif %}
{% for m in messages %}[{{ m.role }}]
{%- if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}
{%- else %}{{ m.content }}{% endif %}
{% endfor %}[assistant]"""

TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ASK = [{"role": "user", "content": "Weather in Oslo?"}]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", CITY), tool("now")]


def schema_format(schema, strict=True):
    described = {"name": "answer", "schema": schema, "strict": strict}
    return {"type": "json_schema", "json_schema": described}


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Model:
    def __init__(self, model_dir, template=None, added=(), special=False):
        self.templater = AutoTokenizer.from_pretrained(model_dir)
        self.templater.add_tokens(list(added), special_tokens=special)
        self.templater.chat_template = template or self.templater.chat_template
        self.planner = ChatPlanner(
            self.templater, len(self.templater), {self.templater.eos_token_id}
        )
        self.plan = self.planner.plan
        self.tokenizer = from_tokenizer(self.templater)

    def allows(self, grammar, text):
        """Whether the grammar takes `text`, as the model would tokenise it, as a whole reply."""
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        tokens = self.templater.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


def read(parser, fragments):
    """Return the reasoning, content and calls that a client would put together."""
    pieces = [piece for text in fragments for piece in parser.feed(text)] + parser.finish()
    calls = []
    for piece in pieces:
        if isinstance(piece, ToolCall):
            assert bool(piece.id) == bool(piece.name) == (piece.index == len(calls))
            if piece.name:
                calls.append((piece.name, ""))
            name, arguments = calls[piece.index]
            calls[piece.index] = (name, arguments + piece.arguments)
    assert parser.has_tool_calls == bool(calls)
    reasoning, content = (
        "".join(piece.text for piece in pieces if isinstance(piece, kind))
        for kind in (Reasoning, Content)
    )
    return reasoning, content, calls
