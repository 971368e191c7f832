"""Writes OpenAI's messages and tools in the terms that a template reads."""

import hashlib
import json
from collections.abc import Iterator
from itertools import count
from typing import Any

from deployments.api.chat.replies.format import HERMES, CallFormat
from deployments.api.chat.replies.markup import NAME
from deployments.api.chat.replies.pieces import SHORT_ID_LENGTH, is_short_id
from deployments.api.chat.templates.habits import REASONING_PLACES, Habits
from deployments.api.chat.templates.jinja import Message, Tool, Variables
from deployments.api.chat.templates.order import joined

_TOOLS_INTRODUCTION = "You can call these tools, each described in JSON:"
_RESULT = "<tool_response>\n{}\n</tool_response>"
_RESULT_HINT = "\nIts result will come back between <tool_response> and </tool_response>."
OWN_MARKUP = HERMES.example() + _RESULT  # has every tag that we write for a template


def convert(
    messages: list[Message], tools: list[Tool], habits: Habits, calls: CallFormat = HERMES
) -> tuple[list[Message], Variables]:
    """Return arranged messages and the tools in the template's own terms."""
    if habits.ids != "any":
        messages = list(_with_fitting_ids(messages, habits))
    messages = [_convert(message, habits) for message in messages]
    if not habits.writes_results:
        messages = _results_as_text(messages)
    if tools and not habits.tools_variable:
        messages = _list_tools(messages, tools, calls, habits)
    if habits.leading_systems == "none" and messages[0]["role"] == "system":
        system, *messages = messages
        if not messages or messages[0]["role"] != "user":
            messages.insert(0, {"role": "user", "content": ""})
        messages[0] = messages[0] | {"content": joined(system["content"], messages[0]["content"])}
    return messages, {habits.tools_variable: tools} if tools and habits.tools_variable else {}


def completed(tool: Tool) -> Tool:
    """Fill in the optional parts of a tool, which some templates take for granted."""
    function = tool["function"] | {"description": tool["function"].get("description") or ""}
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    if isinstance(declared := parameters["properties"], dict):
        parameters["properties"] = {
            name: {"description": "", **_with_text_default(each)} for name, each in declared.items()
        }
    return tool | {"function": function | {"parameters": parameters}}


def _with_text_default(schema: Any) -> dict[str, Any]:
    """gpt-oss's template joins the default of a choice to a string."""
    if not isinstance(schema, dict):
        return {}
    is_choice = "enum" in schema or "oneOf" in schema
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"])}
    return schema


def _with_fitting_ids(messages: list[Message], habits: Habits) -> Iterator[Message]:
    fitting: dict[str, str] = {}  # Clients repeat ids, and a result means the latest such call.
    numbers = count()
    for message in messages:
        for call in message.get("tool_calls", ()):
            if habits.ids == "named":  # The id is all that the model writes of a call's name.
                fitting[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
            elif not is_short_id(call["id"]):
                digest = hashlib.sha256(call["id"].encode()).hexdigest()
                fitting[call["id"]] = digest[:SHORT_ID_LENGTH]
        if calls := message.get("tool_calls"):
            calls = [call | {"id": fitting.get(call["id"], call["id"])} for call in calls]
            yield message | {"tool_calls": calls}
        elif message.get("tool_call_id") in fitting:
            yield message | {"tool_call_id": fitting[message["tool_call_id"]]}
        else:
            yield message


def _convert(message: Message, habits: Habits) -> Message:
    message = dict(message)
    if calls := message.pop("tool_calls", None):
        if habits.calls == "spelled":
            parts = [message["content"], *map(_spell_call, calls)]
            message["content"] = "\n".join(filter(None, parts))
        else:
            message["tool_calls"] = [_convert_call(call, habits) for call in calls]
            message["content"] = message["content"] or habits.empty_content
    if habits.needs_reasoning and message["role"] == "assistant":
        message.setdefault("reasoning_content", "")
    if thought := message.get("reasoning_content"):
        message |= REASONING_PLACES[habits.reasoning_place](thought, message["content"] or "")
    return message


def _convert_call(call: dict[str, Any], habits: Habits) -> Message:
    arguments: object = call["function"].get("arguments") or "{}"
    if habits.calls == "objects":
        arguments = _as_object(str(arguments))
    return call | {"function": call["function"] | {"arguments": arguments}}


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
