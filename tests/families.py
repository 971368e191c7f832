"""Real chat templates on SmolLM2's vocabulary, and the replies that their models would write.

Replies come straight from transformers' rendering of a template, with none of our code.
"""

import json
import re
from os.path import commonprefix

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from tests.resources import real_template

# For each family, its template and the tokens at which its model stops.
FAMILIES = {
    "Qwen3.5": ("Qwen3.5-4B", ["<|im_end|>"]),
    "Qwen3": ("Qwen-Qwen3-0.6B", ["<|im_end|>"]),
    "Qwen3-Coder": ("Qwen3-Coder", ["<|im_end|>"]),
    "GLM": ("GLM-4.7-Flash", ["<|observation|>", "<|user|>"]),
    "Mistral": ("mistralai-Ministral-3-14B-Reasoning-2512", ["</s>"]),
    "Mistral-Small": ("Mistral-Small-3.2-24B-Instruct-2506", ["</s>"]),
    "Mistral-Nemo": ("mistralai-Mistral-Nemo-Instruct-2407", ["</s>"]),
    "Gemma 4": ("google-gemma-4-31B-it", ["<|tool_response>", "<turn|>"]),
    "gpt-oss": ("openai-gpt-oss-120b", ["<|call|>", "<|return|>"]),
    "DeepSeek V3.1": ("deepseek-ai-DeepSeek-V3.1", ["<｜end▁of▁sentence｜>"]),
    "DeepSeek V3.2": ("deepseek-ai-DeepSeek-V3.2", ["<｜end▁of▁sentence｜>"]),
    "MiniMax-M2": ("MiniMax-M2", ["[e~["]),
    "LFM2.5": ("LFM2.5-8B-A1B", ["<|im_end|>"]),
    "Llama 3": ("meta-llama-Llama-3.1-8B-Instruct", ["<|eot_id|>"]),
}
_MARKERS = re.compile(
    r"""<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>\s]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_\w+)>"""
)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")
# Some templates open the reasoning in a prompt, and never write it in a history.
_CLOSERS = {"<think>": "</think>", "my reasoning steps:": "\n[BEGIN FINAL RESPONSE]\n"}

THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
REASONING = "First the file, then the wéather."
START = [
    {"role": "system", "content": "You are a careful agent."},
    {"role": "user", "content": "Save my note, and look at the sky."},
]
CALLS = [
    (
        "write_file",
        {"mode": 420, "path": "007", "text": '  def f():\n\treturn "Grüße, 世界" < 3 & {[\n\nend'},
    ),
    (
        "get.weather-now",
        {
            "days": [1, 2.5, -3],
            "exact": False,
            "where": {"city": "Bodø\nNord", "near": [{"km": 1e3, "ok": True}], "zip": "8006"},
        },
    ),
]
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def schema_of(value):
    if isinstance(value, dict):
        fields = {key: schema_of(each) for key, each in value.items()}
        return {"type": "object", "properties": fields, "required": list(value)}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[-1] if len(value) == 1 else 0.5)}
    return {"type": _TYPES[type(value)]}


TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": schema_of(arguments)},
    }
    for name, arguments in CALLS
]


def family_tokenizer(model_dir, family):
    """Return SmolLM2's tokenizer with a family's template and markers, and its stop tokens."""
    name, stops = FAMILIES[family]
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    tokenizer.chat_template = real_template(name)
    markers = {*_MARKERS.findall(tokenizer.chat_template), *stops}
    tokenizer.add_tokens(sorted(markers | {"<|constrain|>"}), special_tokens=True)
    tokenizer.eos_token = stops[-1]
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)


def save_family(folder, model_dir, family):
    """Write all of a model but its weights, and return the size of its vocabulary."""
    tokenizer, stops = family_tokenizer(model_dir, family)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(tokenizer)}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return tokenizer


def render(tokenizer, messages, variables, prompt):
    specials = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
    return render_jinja_template(
        [messages],
        tools=None if "map(attribute='function')" in tokenizer.chat_template else TOOLS,
        chat_template=tokenizer.chat_template,
        add_generation_prompt=prompt,
        **specials | variables,
    )[0][0]


def written(tokenizer, content="", calls=(), reasoning="", variables=THINKING, history=START[1:]):
    """Return the text that a model writes after `history`, with whatever ends its turn."""
    prompt = render(tokenizer, history, variables, prompt=True)
    text = _with_turn(tokenizer, history, content, calls, reasoning, variables)
    shared = len(commonprefix([text, prompt]))  # noqa: RUF071
    while re.search(r"<[^<>]*\Z", text[:shared]) and shared < len(prompt):  # Not inside a tag.
        shared -= 1
    reply = text[shared:].removeprefix("</think>" * prompt.endswith("</think>"))
    for opener, closer in _CLOSERS.items():
        if (
            prompt.rstrip().endswith(opener)
            and closer not in re.split("write_file|get.weather", reply)[0]
        ):
            return reasoning + closer + reply
    return reply


def _with_turn(tokenizer, history, content, calls, reasoning, variables):
    turn = {"role": "assistant", "content": content}
    turn |= dict.fromkeys(_REASONING_KEYS, reasoning) if reasoning else {"think": ""}
    if "[THINK]" in tokenizer.chat_template and reasoning:
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
        turn["content"] = parts
    if calls:
        turn["tool_calls"] = [
            {"id": f"abcdefg{len(history)}{at}"[-9:], "type": "function", "function": function}
            for at, function in enumerate({"name": n, "arguments": a} for n, a in calls)
        ]
    try:
        return render(tokenizer, [*history, turn], variables, prompt=False)
    except TypeError:  # It wants arguments as a string.
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return render(tokenizer, [*history, turn], variables, prompt=False)


def expressible(tokenizer):
    """Return both calls, or the first if the template takes one call a turn."""
    try:
        return CALLS if CALLS[1][0] in written(tokenizer, calls=CALLS) else CALLS[1:]
    except Exception:
        return CALLS[1:]


def may_think(tokenizer, variables):
    prompt = render(tokenizer, START, variables, prompt=True)
    return not prompt.rstrip().endswith(("</think>", "<channel|>"))


def reply_tokens(tokenizer, stops, text):
    """Return a reply's tokens up to and with its first stop token, which is added if need be."""
    tokens = [*tokenizer.encode(text, add_special_tokens=False), stops[0]]
    return tokens[: min(tokens.index(stop) for stop in stops if stop in tokens) + 1]
