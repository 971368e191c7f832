"""Turns a chat request into a prompt, a grammar, and a way to read the reply."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any, Literal

from deployments.api.chat.grammars.writer import GrammarWriter, constrains
from deployments.api.chat.replies.declared import DeclaredParser, ResponseTemplate
from deployments.api.chat.replies.format import ReplyFormat
from deployments.api.chat.replies.parser import HELD_CHARS, ReplyParser
from deployments.api.chat.replies.pieces import CallIds, Parser
from deployments.api.chat.templates.effort import Effort
from deployments.api.chat.templates.jinja import Jinja, Message, Tool, template_source
from deployments.api.chat.templates.round_trip import Verdict, round_trip
from deployments.api.chat.templates.template import ChatTemplate
from deployments.api.errors import ApiError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ToolChoice = str | dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class ChatPlan:
    text: str
    grammar: str | None
    visible_tokens: frozenset[int]  # the parser needs them, even if they are special
    parser: Callable[[], Parser]  # a new one for each choice


class ChatPlanner:
    """Safe to share between threads. Planning can take a while, so keep it off the event loop."""

    def __init__(
        self,
        templater: "PreTrainedTokenizerBase",
        vocab_size: int,
        stop_tokens: Collection[int],
        response_template: ResponseTemplate | None = None,  # the operator's
    ) -> None:
        self._added_tokens: dict[str, int] = templater.get_added_vocab()
        stops = [name for name, token in self._added_tokens.items() if token in stop_tokens]
        sources = [template_source(templater, with_tools) for with_tools in (False, True)]
        templates = {
            source: ChatTemplate(Jinja(templater, source), self._added_tokens, stops)
            for source in set(sources)
        }
        self._without_tools, self.template = (templates[source] for source in sources)
        self._grammars = GrammarWriter(templater, vocab_size, stop_tokens)
        self._visible: dict[tuple[ReplyFormat, bool], frozenset[int]] = {}
        self.declared = response_template or self._own_declaration(templater)

    @cached_property
    def verdict(self) -> Verdict:
        return self._try(self.declared)

    def plan(
        self,
        messages: list[Message],
        tools: list[Tool] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool | None = None,
        response_format: dict[str, Any] | None = None,
        template_kwargs: dict[str, Any] | None = None,
        effort: Effort | None = None,
        streamed: bool = True,
        may_end_early: bool = True,  # False if the client has asked for a least length
    ) -> ChatPlan:
        functions, forced = _callable_functions(tools or [], tool_choice)
        names_one = isinstance(tool_choice, dict) and tool_choice.get("type") == "function"
        parallel = parallel_tool_calls is not False and not names_one
        # The prompt lists every tool whatever the choice, so a new choice keeps the cached prefix.
        template = self.template if tools else self._without_tools
        variables = (template.variables_for(effort) if effort else {}) | (template_kwargs or {})
        text = template.render(messages, tools or [], variables)
        form, thinking = template.form, template.form.thinking_after(text)

        content: Literal["json", "text", "none"] = "json" if constrains(response_format) else "text"
        content = "none" if forced else content
        enforced = list(functions.values())
        if content == "text":
            # Where the form of calls is not known, a grammar could not tell when one begins.
            can_enforce = may_end_early and self._knows_calls and not self.declared
            enforced = _only_strict(enforced) if can_enforce else []
        grammar = None
        if content != "text" or enforced:
            grammar = self._grammars.write(
                response_format, enforced, form, parallel, thinking, content
            )

        schemas = {name: function.get("parameters") for name, function in functions.items()}
        used_ids = {call["id"] for each in messages for call in each.get("tool_calls") or ()}
        # A grammar vouches for how a call will end. A whole reply can wait to see it.
        held = 0 if forced else HELD_CHARS if streamed else inf
        declared = None if grammar else self.declared
        prefix = declared.turn_so_far(text) if declared else ""

        def parser() -> Parser:
            ids = CallIds(template.habits.ids == "short", used_ids)
            if declared:
                return DeclaredParser(declared, prefix, schemas, parallel, ids)
            return ReplyParser(form, schemas, thinking, parallel, held, ids)

        return ChatPlan(text, grammar, self._visible_tokens(form, bool(functions)), parser)

    def warm_up(self) -> None:
        """Prepare for grammars now. It holds the GIL for a second, and would pause all streams."""
        with suppress(ApiError, ValueError):  # Then only requests for a grammar fail.
            self.grammar_for({"type": "json_object"})

    def grammar_for(self, response_format: dict[str, Any] | None) -> str | None:
        return self._grammars.write(response_format) if constrains(response_format) else None

    @property
    def _knows_calls(self) -> bool:
        return self.template.has_own_calls or not self.template.habits.tools_variable

    def _visible_tokens(self, form: ReplyFormat, with_calls: bool) -> frozenset[int]:
        if (form, with_calls) not in self._visible:
            markup = " ".join(form.markup(with_calls))
            if form.turn_end.strip() not in self._added_tokens:  # Else hiding it is enough.
                markup += form.turn_end
            self._visible[form, with_calls] = frozenset(
                token
                for name, token in self._added_tokens.items()
                if name in markup or (self.declared and self.declared.mentions(name))
            )
        return self._visible[form, with_calls]

    def _own_declaration(self, templater: "PreTrainedTokenizerBase") -> ResponseTemplate | None:
        """Return the model's `response_template`, unless our description says the same."""
        if not (spec := getattr(templater, "response_template", None)):
            return None
        declared = ResponseTemplate(spec)
        ours, theirs = self._try(None), self._try(declared)
        calls_agree = ours.tool_calls and theirs.tool_calls if declared.has_calls else True
        reasoning_agrees = ours.reasoning and theirs.reasoning if declared.has_reasoning else True
        return None if calls_agree and reasoning_agrees else declared

    def _try(self, declared: ResponseTemplate | None) -> Verdict:
        def parser(prompt: str, schemas: dict[str, Any]) -> Parser:
            if declared:
                prefix = declared.turn_so_far(prompt)
                return DeclaredParser(declared, prefix, schemas, True, CallIds())
            form = self.template.form
            return ReplyParser(form, schemas, form.thinking_after(prompt))

        return round_trip(self.template, parser)


def _only_strict(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Let the others take any arguments. If none is strict, there is nothing to enforce."""
    if not any(function.get("strict") for function in functions):
        return []
    free = {"parameters": {"type": "object"}}
    return [function if function.get("strict") else function | free for function in functions]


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
