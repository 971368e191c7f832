"""Fits OpenAI's messages and tools to what a model's chat template understands."""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from deployments.api.chat.effort import Effort, effort_variables
from deployments.api.chat.markup import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, CallFormat, call_head
from deployments.api.errors import ApiError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]
Tool = dict[str, Any]

# What transformers passes on to its renderer, beside the arguments of `apply_chat_template`.
_RENDERER_NAMES = {"self", "messages", "conversations", "return_assistant_tokens_mask"}

_TOOLS_INTRODUCTION = "You can call these tools, each described in JSON:"
_TOOLS_INSTRUCTION = (
    f"To call one, write:\n{CALL_OPEN}\n"
    f'{{"name": "the tool\'s name", "arguments": {{"an argument": "its value"}}}}\n{CALL_CLOSE}\n'
    "Its result will come back between <tool_response> and </tool_response>."
)
OWN_MARKUP = _TOOLS_INSTRUCTION  # has every tag that we write for a template without tools


class ChatTemplate:
    """The template that a tokenizer uses for chats with tools, or for chats without."""

    def __init__(self, templater: "PreTrainedTokenizerBase", with_tools: bool) -> None:
        self._templater = templater
        source = templater.chat_template or ""
        if isinstance(source, dict):
            source = (with_tools and source.get("tool_use")) or source.get("default", "")
        self._source = str(source)
        self._knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", self._source))
        is_llama = self._knows_tools and "ipython" in self._source and CALL_OPEN not in self._source
        self.call_format = CallFormat.LLAMA if is_llama else CallFormat.HERMES
        self.thinks = THINK_CLOSE in self._source or "<think>" in self._source
        arguments = inspect.signature(templater.apply_chat_template).parameters
        self._efforts: dict[Effort, dict[str, Any]] = {}
        self._reserved = {*arguments, *_RENDERER_NAMES}

    def render(self, messages: list[Message], tools: list[Tool], variables: dict[str, Any]) -> str:
        """Apply the template, up to where the assistant's answer begins."""
        if not self._source:
            raise ApiError("The model has no chat template. Use /v1/completions.", "messages")
        if taken := sorted(self._reserved.intersection(variables)):
            raise ApiError(
                f"{taken[0]!r} is not a variable that can be set.", "chat_template_kwargs"
            )
        failures = []
        for conversation in self._forms(list(map(_without_nulls, messages)), tools):
            try:
                text = self._templater.apply_chat_template(
                    conversation,
                    tools=[*tools] if tools and self._knows_tools else None,
                    chat_template=self._source,
                    tokenize=False,
                    add_generation_prompt=True,
                    **variables,
                )
                return str(text)
            except Exception as error:  # A template is a program, and can raise anything.
                failures.append(str(error)[:300])
        raise ApiError(f"The model's chat template failed: {failures[0]}", "messages")

    def variables_for(self, effort: Effort) -> dict[str, Any]:
        if effort not in self._efforts:
            self._efforts[effort] = effort_variables(effort, self._source, self._accepts)
        return self._efforts[effort]

    def _accepts(self, variables: dict[str, Any]) -> bool:
        with suppress(ApiError):
            return bool(self.render([{"role": "user", "content": "Hello"}], [], variables))
        return False

    def _forms(self, messages: list[Message], tools: list[Tool]) -> Iterator[list[Message]]:
        """Yield the conversation in the usual form, then in one for templates that refuse it."""
        if self._knows_tools:
            yield [_with_object_arguments(message) for message in messages]
            if any("tool_calls" in message for message in messages):
                yield messages
            return
        yield (spelled := _spell_out(messages, tools))
        if tools and [message["role"] for message in spelled[:2]] == ["system", "user"]:
            system, user, *rest = spelled  # Some templates have no system role.
            yield [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]


def _without_nulls(message: Message) -> Message:
    """Templates ask `'tool_calls' in message`, and join `content` to other strings."""
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"content": given.get("content", "")}


def _with_object_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        try:
            arguments = json.loads(call["function"].get("arguments") or "{}")
        except (ValueError, RecursionError):  # A model wrote them, and may have been cut short.
            arguments = call["function"]["arguments"]
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}


def _spell_out(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """Write tools, calls and results as text. No turn's text depends on a later turn."""
    spelled: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            if after_result:
                spelled[-1]["content"] += f"\n{text}"
            else:
                spelled.append({"role": "user", "content": text})
        elif "tool_calls" in message:
            parts = [message["content"], *map(_spell_call, message["tool_calls"])]
            spelled.append({"role": message["role"], "content": "\n".join(filter(None, parts))})
        else:
            spelled.append(message)
        after_result = is_result
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = f"{_TOOLS_INTRODUCTION}\n{listed}\n\n{_TOOLS_INSTRUCTION}"
        if spelled and spelled[0]["role"] == "system":
            text = f"{spelled.pop(0)['content']}\n\n{text}"
        spelled.insert(0, {"role": "system", "content": text})
    return spelled


def _spell_call(call: dict[str, Any]) -> str:
    """Write a call just as the grammar has a model write it, so that its tokens stay cached."""
    head = call_head(json.dumps(call["function"]["name"]), CallFormat.HERMES)
    return f"{CALL_OPEN}\n{head}{call['function'].get('arguments') or '{}'}}}\n{CALL_CLOSE}"
