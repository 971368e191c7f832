"""Works out a model's reply format from how its template writes the assistant's turns."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from deployments.api.chat.replies.format import HERMES, ReplyFormat, Span
from deployments.api.chat.replies.markup import (
    common_end,
    common_start,
    first_atom,
    from_last_tag,
    leading_space,
)
from deployments.api.chat.replies.variants import with_variants
from deployments.api.chat.templates.derive_calls import derive_calls
from deployments.api.chat.templates.jinja import Message, Variables
from deployments.api.chat.templates.prober import Prober
from deployments.api.chat.templates.probes import (
    ARGUMENTS,
    ASKED,
    CONTENT,
    FUNCTIONS,
    IDS,
    QUESTION,
    REASONING,
    answered,
    says,
    turn,
)

_EMPTY_BLOCK = re.compile(r"(<([^<>/]+)>)(\s*)(</\2>\s*)\Z")


class Turns:
    """The text of assistant's turns, from where a model begins to write to its stop token."""

    def __init__(
        self, prober: Prober, off: Variables, tokens: Collection[str], stops: Collection[str]
    ) -> None:
        """`prober` has thinking on, and `off` turns it off. `tokens` name the added tokens."""
        self.prober, self._stops, self.tokens = prober, stops, tokens
        self.prompts = on, off_prompt = prober.follows(), replace(prober, variables=off).follows()
        earlier = prober.follows(turn(CONTENT), says("user", "Again"))
        last = prober.follows(turn(CONTENT), prompt=False)
        header = common_start([text for text in (on, earlier, last) if text], tokens)
        # A template may also turn thinking off with a word in the user's message.
        self.header = common_start([header, off_prompt], tokens) or header
        self.opening = on.removeprefix(self.header)

    def before_results(self, message: Message) -> str:
        return self.prober.follows(*answered(message)).removeprefix(self.header)

    def text(self, message: Message) -> str:
        text = self.prober.follows(message, prompt=False).removeprefix(self.header)
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        last_word = max(text.rfind(word) for word in filter(None, [message["content"], *names]))
        ends = (text.find(stop, last_word) for stop in self._stops)
        return text[: min((end for end in ends if end >= 0), default=None)]


def derive_format(turns: Turns) -> tuple[ReplyFormat, bool]:
    """Return the format, and whether its calls are in the model's own form."""
    prober, tokens = turns.prober, turns.tokens
    form = ReplyFormat(HERMES, _find_reasoning(turns) or _guess_reasoning(turns))
    prompt_end = form.reasoning_in(turns.prompts[0]).strip()
    if form.reasoning and prompt_end == form.reasoning.close.strip():
        form = replace(form, close_ends_prompts=True)

    def body(content: str, *calls: dict[str, Any]) -> str:
        return form.without_empty_reasoning(turns.text(turn(content, *calls)))

    before, _, ending = body(CONTENT).partition(CONTENT)
    if form.reasoning_in(before):  # The template takes a last turn for one that is to be continued.
        before = ""
    turn_end, calls = ending, None
    if prober.habits.calls != "spelled":
        turn_end = common_end([ending, body("", ARGUMENTS)], tokens)
        parallel = not prober.habits.one_call_a_turn
        calls = derive_calls(lambda *each: body("", *each).removesuffix(turn_end), parallel, tokens)
    if calls is None:
        # A template that cannot write calls may still tell the model how to.
        asks_for_hermes = "<tool_call>" in prober.render(ASKED).partition(QUESTION)[0]
        is_own = asks_for_hermes and prober.habits.calls == "spelled"
        return replace(form, content=Span(before), preamble=Span(before), turn_end=ending), is_own
    content = Span(before, ending.removesuffix(turn_end))
    preamble = content if before.strip() else Span(before)
    form = replace(form, calls=calls, content=content, preamble=preamble, turn_end=turn_end)
    if not prober.habits.misplaces_preamble:
        form = _with_preamble(form, turns)
    return with_variants(form), True


def _find_reasoning(turns: Turns) -> Span | None:
    """The closing markup is what a turn with reasoning has more than one without."""
    opening, closes, ways_on = "", [], {}
    for kind, content, calls in (("content", CONTENT, ()), ("calls", "", (ARGUMENTS,))):
        text = turns.text(turn(content, *calls, reasoning=REASONING))
        if REASONING in text:
            opening, _, rest = text.partition(REASONING)
            way = ways_on[kind] = _up_to_a_word(rest)
            plain = _up_to_a_word(turns.text(turn(content, *calls)))
            if plain.strip() and way.endswith(plain):
                closes.append(way.removesuffix(plain))
    shared = common_start(ways_on.values(), turns.tokens)
    if ways_on.keys() == {"calls"}:  # Nothing then shows where the markup of the call begins.
        shared = leading_space(shared) + first_atom(shared)
    if not (close := next(filter(str.strip, [*closes, shared]), "")):
        return None
    openings = (opening, turns.opening, from_last_tag(turns.header))
    return Span(next(filter(str.strip, openings), "<think>"), close)


def _guess_reasoning(turns: Turns) -> Span | None:
    """Some templates never write reasoning, but open it, close it, or cut it out of content."""
    for prompt in turns.prompts:
        if found := _EMPTY_BLOCK.search(prompt):
            padding = found[3][:1]
            return Span(found[1] + padding, padding + found[4])
    if found := re.fullmatch(r"\s*<([^<>/]+)>(\s*)", turns.opening):
        return Span(found[0], f"{found[2]}</{found[1]}>{found[2] * 2}")
    if re.search("</?think>", turns.prober.jinja.source):
        return Span("<think>\n", "\n</think>\n\n")
    return None


def _up_to_a_word(text: str) -> str:
    return re.split("|".join([CONTENT, *FUNCTIONS, *IDS]), text)[0]


def _with_preamble(form: ReplyFormat, turns: Turns) -> ReplyFormat:
    """Learn what stands around content that calls follow, if the template writes such content."""
    both, only_call = (
        form.without_empty_reasoning(turns.before_results(turn(content, ARGUMENTS)))
        for content in (CONTENT, "")
    )
    opening, found, rest = both.partition(CONTENT)
    call = only_call.removeprefix(form.calls.openings[0])
    if not (found and rest.endswith(call)):
        return form
    lead = rest.removesuffix(call)
    close = lead.removesuffix(common_end([lead, form.calls.openings[0]], turns.tokens))
    # Within a tag, or a turn of its own, a mere word or brace would do to begin a call.
    is_marked = bool(lead.strip()) or form.calls.after_content is not None
    calls = replace(form.calls, after_content=lead if is_marked else None)
    return replace(form, calls=calls, preamble=Span(opening, close))
