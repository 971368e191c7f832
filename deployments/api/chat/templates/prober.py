"""Finds a template's habits, by trying the forms of a conversation until one shows in its text."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from deployments.api.chat.templates.habits import REASONING_PLACES, Habits
from deployments.api.chat.templates.history import convert
from deployments.api.chat.templates.jinja import Jinja, Message, Variables
from deployments.api.chat.templates.order import arrange
from deployments.api.chat.templates.probes import (
    ARGUMENTS,
    ASKED,
    CONTENT,
    FUNCTIONS,
    IDS,
    NOTE,
    QUESTION,
    REASONING,
    RESULT,
    SYSTEM,
    TEXT,
    TOOLS,
    after,
    answered,
    says,
    turn,
)


@dataclass(frozen=True)
class Prober:
    """Renders probes with some habits, and gives "" where the template refuses them."""

    jinja: Jinja
    variables: Variables
    habits: Habits

    def render(self, messages: list[Message], prompt: bool = True) -> str:
        tools = TOOLS if self.habits.tools_variable else []
        messages, listed = convert(arrange(messages, self.habits), tools, self.habits)
        return self.jinja.try_render(messages, self.variables | listed, prompt)

    def follows(self, *messages: Message, prompt: bool = True) -> str:
        """Return the text of messages that follow the question."""
        return after(QUESTION, self.render([*ASKED, *messages], prompt))

    def first(self, works: Callable[["Prober"], bool], *options: dict[str, Any]) -> "Prober":
        """Return a prober with the first change of habits that works, or else this one."""
        changed = (replace(self, habits=replace(self.habits, **option)) for option in options)
        return next(filter(works, changed), self)


def find_habits(jinja: Jinja, thinking: Variables) -> Habits:
    """`thinking` are the variables that turn reasoning on."""
    prober = Prober(jinja, thinking, Habits())
    # Some templates take their tools under a name of their own, such as `xml_tools`.
    names = dict.fromkeys(["tools", *re.findall(r"\b\w+_tools\b", jinja.source)])
    prober = prober.first(_lists_tools, *_each(tools_variable=names))
    prober = prober.first(_writes_content, *_each(needs_reasoning=[False, True]))
    forms = _each(
        ids=["any", "short", "named"],
        calls=["objects", "strings"],
        empty_content=["", None],
        writes_results=[True],
    )
    prober = prober.first(_writes_a_call, *forms)
    if prober.habits.tools_variable and prober.habits.calls == "spelled":
        prober = prober.first(_writes_a_call, {"writes_results": True})
    prober = _without_empty_content(prober)
    prober = prober.first(_writes_two_calls, *_each(one_call_a_turn=[False, True]))
    prober = prober.first(_writes_reasoning, *_each(reasoning_place=REASONING_PLACES))
    prober = prober.first(_writes_systems, *_each(leading_systems=["many", "one", "none"]))
    prober = prober.first(_writes_any_order, *_each(alternates=[False, True]))
    return replace(
        prober.habits,
        misplaces_preamble=_misplaces_preamble(prober),
        later_systems=_writes_later_systems(prober),
    )


def _each(**values: Iterable[Any]) -> list[dict[str, Any]]:
    return [dict(zip(values, each, strict=True)) for each in product(*values.values())]


def _lists_tools(prober: Prober) -> bool:
    return FUNCTIONS[1] in prober.render(ASKED)


def _writes_content(prober: Prober) -> bool:
    return CONTENT in prober.follows(turn(CONTENT), says("user", "Again"))


def _without_empty_content(prober: Prober) -> Prober:
    """Some templates write the markup of content around an empty string, which no model does."""
    messages = answered(turn("", ARGUMENTS))
    usual = prober.follows(*messages)

    def is_shorter(other: Prober) -> bool:
        text = other.follows(*messages)
        from_call = usual.partition(FUNCTIONS[0])[2]
        return _writes_a_call(other) and len(text) < len(usual) and text.endswith(from_call)

    return prober.first(is_shorter, {"empty_content": None})


def _writes_a_call(prober: Prober) -> bool:
    call = turn("", ARGUMENTS)
    call["tool_calls"][0]["id"] = f"call_{IDS[0]}"  # An id of the usual length.
    written, found, _ = prober.follows(*answered(call)).partition(RESULT)
    # A template that expects a string would print an object as Python does.
    return (
        bool(found)
        and FUNCTIONS[0] in written
        and TEXT in written
        and str(ARGUMENTS) not in written
    )


def _writes_two_calls(prober: Prober) -> bool:
    return prober.follows(*answered(turn("", ARGUMENTS, ARGUMENTS))).count(TEXT) == 2


def _writes_reasoning(prober: Prober) -> bool:
    with_call = prober.follows(*answered(turn("", ARGUMENTS, reasoning=REASONING)))
    with_content = prober.follows(turn(CONTENT, reasoning=REASONING), prompt=False)
    prints_parts = re.search(r"""["']thinking["']:""", with_call + with_content)
    return REASONING in with_call + with_content and not prints_parts


def _writes_systems(prober: Prober) -> bool:
    """Whether they show, and also stay once the assistant has answered."""
    start = [says("system", SYSTEM), says("system", NOTE), *ASKED]
    texts = prober.render(start), prober.render([*start, *answered(turn("", ARGUMENTS))])
    return all(NOTE in after(SYSTEM, text) and QUESTION in text for text in texts if text) and bool(
        texts[0]
    )


def _writes_any_order(prober: Prober) -> bool:
    return NOTE in prober.follows(says("user", NOTE))


def _misplaces_preamble(prober: Prober) -> bool:
    if prober.habits.calls == "spelled":
        return False
    message = turn(CONTENT, ARGUMENTS, reasoning=REASONING)
    written, _, rest = prober.follows(*answered(message)).partition(RESULT)
    only_call = prober.follows(turn("", ARGUMENTS, reasoning=REASONING), prompt=False).rstrip()
    is_own_turn = CONTENT in written and bool(only_call) and written.startswith(only_call)
    return TEXT not in written or CONTENT not in written or CONTENT in rest or is_own_turn


def _writes_later_systems(prober: Prober) -> bool:
    """Whether each stands in its place, and leaves all that came before it as it was."""
    start, note = [says("system", SYSTEM), *ASKED], says("system", NOTE)
    loop = answered(turn("", ARGUMENTS, reasoning=REASONING))
    for before, word in ((start, QUESTION), ([*start, *loop], RESULT)):
        earlier = prober.render(before).rpartition(word)[0] + word
        for later in ([], loop, [turn(CONTENT), *ASKED]):
            text = prober.render([*before, note, *later])
            unchanged = text.startswith(earlier) or (later and later is not loop)
            if not (unchanged and NOTE in text.partition(word)[2] and text.count(NOTE) == 1):
                return False
    return True
