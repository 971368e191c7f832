"""How models mark tool calls and thinking in their text."""

from enum import Enum, auto

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call.


class CallFormat(Enum):
    HERMES = auto()  # <tool_call>{"name": ..., "arguments": ...}</tool_call>, Qwen's too
    LLAMA = auto()  # a reply that is {"name": ..., "parameters": ...}


class Thinking(Enum):
    OFF = auto()
    OPTIONAL = auto()  # the reply may begin with a think block
    OPEN = auto()  # the prompt has already opened one


def call_head(quoted_name: str, call_format: CallFormat) -> str:
    """Return a call's JSON up to its arguments, spaced as the models' templates space it."""
    key = "parameters" if call_format is CallFormat.LLAMA else "arguments"
    return f'{{"name": {quoted_name}, "{key}": '
