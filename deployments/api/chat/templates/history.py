"""Fits OpenAI's messages and tools to the habits of a template.

No message's form depends on a later turn, so each prompt can be a prefix of the next.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from deployments.api.chat.replies.format import HERMES, CallFormat
from deployments.api.chat.replies.markup import NAME
from deployments.api.chat.replies.pieces import SHORT_ID_LENGTH, is_short_id
from deployments.api.chat.templates.jinja import Message, Tool, Variables

_TOOLS_INTRODUCTION = "You can call these tools, each described in JSON:"
_RESULT = "<tool_response>\n{}\n</tool_response>"
_RESULT_HINT = "\nIts result will come back between <tool_response> and </tool_response>."
OWN_MARKUP = HERMES.example() + _RESULT  # has every tag that we write for a template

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
    misplaces_preamble: bool = False  # It fails on content before calls, or moves it behind them.
    leading_systems: Literal["none", "one", "many"] = "many"
    later_systems: bool = True


def arrange(messages: list[Message], habits: Habits) -> list[Message]:
    """Return the messages that the template will get, still in OpenAI's form."""
    messages = list(map(_without_nulls, messages))
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if habits.leading_systems != "many" and len(leading) > 1:
        leading = [leading[0] | {"content": _joined(*(each["content"] for each in leading))}]
    if not habits.later_systems:
        rest = _without_systems(rest)
    return leading + (list(_one_call_each(rest)) if habits.one_call_a_turn else rest)


def convert(
    messages: list[Message], tools: list[Tool], habits: Habits, calls: CallFormat = HERMES
) -> tuple[list[Message], Variables]:
    """Return arranged messages and the tools in the template's own terms."""
    ids = _fitting_ids(messages, habits)
    messages = [_convert(message, habits, ids) for message in messages]
    if not habits.writes_results:
        messages = _results_as_text(messages)
    if tools and not habits.tools_variable:
        messages = _list_tools(messages, tools, calls, habits)
    if habits.leading_systems == "none" and messages[0]["role"] == "system":
        system, *messages = messages
        if not messages or messages[0]["role"] != "user":
            messages.insert(0, {"role": "user", "content": ""})
        messages[0] = messages[0] | {"content": _joined(system["content"], messages[0]["content"])}
    return messages, {habits.tools_variable: tools} if tools and habits.tools_variable else {}


def completed(tool: Tool) -> Tool:
    """Fill in the optional parts of a tool, which some templates take for granted."""
    function: dict[str, Any] = {"description": ""} | _without_nones(tool["function"])
    parameters: dict[str, Any] = {"type": "object", "properties": {}} | function.get(
        "parameters", {}
    )
    if isinstance(declared := parameters["properties"], dict):
        parameters["properties"] = {
            name: {"description": ""} | each if isinstance(each, dict) else {"description": ""}
            for name, each in declared.items()
        }
    return tool | {"function": function | {"parameters": parameters}}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without_nones(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _without_nulls(message: Message) -> Message:
    """Templates ask `'tool_calls' in message`, and join `content` to other strings."""
    return _without_nones(message) | {"content": message.get("content") or ""}


def _without_systems(messages: list[Message]) -> list[Message]:
    """Add each system message to a neighbour. As a user's turn, it would end the tool loop."""
    placed: list[Message] = []
    note = ""
    for message in messages:
        if message["role"] == "system":
            note = _joined(note, message["content"] and f"System: {message['content']}")
            if placed[-1]["role"] != "assistant":
                placed[-1] = placed[-1] | {"content": _joined(placed[-1]["content"], note)}
                note = ""
            continue
        if note and message["role"] == "assistant":
            placed += [{"role": "user", "content": note}, message]
        else:
            placed.append(message | {"content": _joined(note, message["content"])})
        note = ""
    return [*placed, {"role": "user", "content": note}] if note else placed


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Turn several calls into as many turns, each followed by its result."""
    waiting: list[dict[str, Any]] = []
    results: list[Message] = []
    for message in [*messages, {"role": "end"}]:
        if waiting and message["role"] == "tool":
            results.append(message)
            continue
        by_id = {result.get("tool_call_id"): result for result in results}
        if len(by_id) == len(results) and by_id.keys() == {call["id"] for call in waiting}:
            results = [by_id[call["id"]] for call in waiting]
        for at, call in enumerate(waiting):
            yield from [{"role": "assistant", "content": "", "tool_calls": [call]}] if at else []
            yield from results[at : at + 1]
        yield from results[len(waiting) :]
        waiting, results = message.get("tool_calls", []), []
        if message["role"] != "end":
            yield message | {"tool_calls": waiting[:1]} if waiting else message


def _fitting_ids(messages: list[Message], habits: Habits) -> Callable[[str], str]:
    if habits.ids == "short":
        return _short_id
    named: dict[str, str] = {}
    if habits.ids == "named":  # The id is all that the model writes of a call's name.
        calls = (call for message in messages for call in message.get("tool_calls", ()))
        for number, call in enumerate(calls):
            named.setdefault(call["id"], f"functions.{call['function']['name']}:{number}")
    return lambda given: named.get(given, given)


def _short_id(given: str) -> str:
    return (
        given
        if is_short_id(given)
        else hashlib.sha256(given.encode()).hexdigest()[:SHORT_ID_LENGTH]
    )


def _convert(message: Message, habits: Habits, ids: Callable[[str], str]) -> Message:
    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = ids(message["tool_call_id"])
    if calls := message.pop("tool_calls", None):
        if habits.calls == "spelled":
            parts = [message["content"], *map(_spell_call, calls)]
            message["content"] = "\n".join(filter(None, parts))
        else:
            message["tool_calls"] = [_convert_call(call, habits, ids) for call in calls]
            message["content"] = message["content"] or habits.empty_content
    if habits.needs_reasoning and message["role"] == "assistant":
        message.setdefault("reasoning_content", "")
    if thought := message.get("reasoning_content"):
        message |= REASONING_PLACES[habits.reasoning_place](thought, message["content"] or "")
    return message


def _convert_call(call: dict[str, Any], habits: Habits, ids: Callable[[str], str]) -> Message:
    arguments: object = call["function"].get("arguments") or "{}"
    if habits.calls == "objects":
        arguments = _as_object(str(arguments))
    return call | {"id": ids(call["id"]), "function": call["function"] | {"arguments": arguments}}


def _as_object(arguments: str) -> dict[str, Any]:
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):  # A model wrote them, and may have been cut short.
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _spell_call(call: dict[str, Any]) -> str:
    """Write a call just as the grammar has a model write it, so that its tokens stay cached."""
    head = HERMES.heads[0].replace(NAME, json.dumps(call["function"]["name"])[1:-1])
    return head + (call["function"].get("arguments") or "{}") + HERMES.tails[0]


def _results_as_text(messages: list[Message]) -> list[Message]:
    spelled: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result and after_result:
            spelled[-1]["content"] += "\n" + _RESULT.format(message["content"])
        elif is_result:
            spelled.append({"role": "user", "content": _RESULT.format(message["content"])})
        else:
            spelled.append(message)
        after_result = is_result
    return spelled


def _list_tools(
    messages: list[Message], tools: list[Tool], calls: CallFormat, habits: Habits
) -> list[Message]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = calls.example("the tool's name", "an argument", "its value")
    hint = "" if habits.writes_results else _RESULT_HINT
    text = f"{_TOOLS_INTRODUCTION}\n{listed}\n\nTo call one, write:\n{example}{hint}"
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
