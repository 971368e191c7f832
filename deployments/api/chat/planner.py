"""Turns a chat request into a prompt, a grammar, and a way to read the reply."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from deployments.api.chat.effort import Effort
from deployments.api.chat.grammar import GrammarWriter, constrains
from deployments.api.chat.markup import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    Thinking,
)
from deployments.api.chat.parser import ReplyParser
from deployments.api.chat.template import ChatTemplate, Message, Tool
from deployments.api.errors import ApiError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ToolChoice = str | dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class ChatPlan:
    text: str
    grammar: str | None
    visible_tokens: frozenset[int]  # the parser needs them, even if they are special
    parser: Callable[[], ReplyParser]  # a new one for each choice


class ChatPlanner:
    """Safe to share between threads. Planning can take a while, so keep it off the event loop."""

    def __init__(
        self, templater: "PreTrainedTokenizerBase", vocab_size: int, stop_tokens: Collection[int]
    ) -> None:
        self._without_tools = ChatTemplate(templater, with_tools=False)
        self._with_tools = ChatTemplate(templater, with_tools=True)
        self._grammars = GrammarWriter(templater, vocab_size, stop_tokens)
        self._added_tokens = templater.get_added_vocab()

    def plan(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        response_format: dict[str, Any] | None = None,
        template_kwargs: dict[str, Any] | None = None,
        effort: Effort | None = None,
    ) -> ChatPlan:
        functions, forced = _callable_functions(tools or [], tool_choice)
        names_one = isinstance(tool_choice, dict) and tool_choice.get("type") == "function"
        parallel = parallel_tool_calls is not False and not names_one
        # The prompt lists every tool whatever the choice, so a new choice keeps the cached prefix.
        template = self._with_tools if tools else self._without_tools
        variables = (template.variables_for(effort) if effort else {}) | (template_kwargs or {})
        text = template.render(messages, tools or [], variables)
        thinking = _thinking_after(text) if template.thinks else Thinking.OFF
        grammar = self._grammars.write(
            None if forced else response_format,
            functions.values() if forced or constrains(response_format) else (),
            template.call_format,
            parallel,
            thinking,
        )
        tags = [CALL_OPEN, CALL_CLOSE] if functions else []
        if thinking is not Thinking.OFF:
            tags += [THINK_OPEN, THINK_CLOSE]
        visible = frozenset(self._added_tokens[tag] for tag in tags if tag in self._added_tokens)
        names = tuple(functions)
        parser = partial(ReplyParser, names, template.call_format, thinking, forced, parallel)
        return ChatPlan(text, grammar, visible, parser)

    def warm_up(self) -> None:
        """Prepare for grammars now. It holds the GIL for a second, and would pause all streams."""
        with suppress(ApiError, ValueError):  # Then only requests for a grammar fail.
            self.grammar_for({"type": "json_object"})

    def grammar_for(self, response_format: dict[str, Any] | None) -> str | None:
        return self._grammars.write(response_format)


def _thinking_after(prompt: str) -> Thinking:
    ending = prompt[-64:].rstrip()
    if ending.endswith(THINK_OPEN):
        return Thinking.OPEN
    return Thinking.OFF if ending.endswith(THINK_CLOSE) else Thinking.OPTIONAL


def _callable_functions(
    tools: list[Tool], choice: ToolChoice
) -> tuple[dict[str, dict[str, Any]], bool]:
    """Return the functions that the reply may call, by name, and whether it must call one."""
    if any("function" not in tool for tool in tools):
        raise ApiError("Only functions are supported.", "tools")
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if len(functions) < len(tools):
        raise ApiError("Two tools have the same name.", "tools")
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
        try:
            names = [tool["function"]["name"] for tool in allowed["tools"]]
            functions, choice = {name: functions[name] for name in names}, allowed["mode"]
        except (KeyError, TypeError):
            raise ApiError("It must name a function that is in tools.", "tool_choice") from None
    if choice == "required" and not functions:
        raise ApiError("A call is required, but there are no tools.", "tool_choice")
    return ({} if choice == "none" else functions), choice == "required"
