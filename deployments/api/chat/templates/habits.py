"""What a chat template demands of a conversation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from deployments.api.chat.templates.jinja import Message

# The places where templates look for a turn's reasoning, given that and its content.
REASONING_PLACES: dict[str, Callable[[str, str], Message]] = {
    "reasoning_content": lambda thought, _: {"reasoning_content": thought},
    "reasoning": lambda thought, _: {"reasoning": thought},
    "thinking": lambda thought, _: {"thinking": thought},
    "thought": lambda thought, _: {"thought": thought},
    "tool_plan": lambda thought, _: {"tool_plan": thought},
    "parts": lambda thought, text: {
        "content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
    },
}


@dataclass(frozen=True)
class Habits:
    """What a template needs. The defaults are those of one that knows nothing of tools."""

    tools_variable: str | None = None  # None if we have to list the tools in the system message
    calls: Literal["objects", "strings", "spelled"] = "spelled"  # how it takes their arguments
    ids: Literal["any", "short", "named"] = "any"
    empty_content: str | None = ""  # of a turn that has only calls
    one_call_a_turn: bool = False
    writes_results: bool = False
    reasoning_place: str = "reasoning_content"
    needs_reasoning: bool = False  # It refuses a turn that lacks the field.
    misplaces_preamble: bool = False  # It refuses, drops or moves the content before calls.
    leading_systems: Literal["none", "one", "many"] = "many"
    later_systems: bool = True
    alternates: bool = False  # It refuses anything but a user's turn, an answer, a user's turn, ...
