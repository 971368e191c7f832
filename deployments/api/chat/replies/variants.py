"""What models write although their templates never do, so that no probe can show it."""

import re
from dataclasses import replace

from deployments.api.chat.replies.format import CallFormat, ReplyFormat, Span
from deployments.api.chat.replies.markup import ID, NAME, atoms

_CHANNEL_HEAD = re.compile(rf" to=functions\.{NAME}<\|channel\|>commentary.*<\|message\|>")
_NEXT_MESSAGE = "<|start|>assistant"


def with_variants(form: ReplyFormat) -> ReplyFormat:
    form = replace(form, calls=_as_object(_without_id(form.calls)))
    return _with_channels(form) if _CHANNEL_HEAD.fullmatch(form.calls.heads[0]) else form


def _without_id(calls: CallFormat) -> CallFormat:
    """The id in a history is the server's, and a model often writes none."""
    head, tail = calls.heads[0], calls.tails[0]
    if found := re.fullmatch(f"(.*{NAME})([^{NAME}]*){ID}(.*)", head, re.DOTALL):
        closing_quote = found[2][:1] if found[2][:1] == found[3][:1] == '"' else ""
        bare = found[1] + closing_quote + found[3].removeprefix(closing_quote)
        return replace(calls, heads=(head, bare))
    if ID in tail:
        return replace(calls, tails=(tail, tail.partition(ID)[2].removeprefix('"')))
    return calls


def _as_object(calls: CallFormat) -> CallFormat:
    """A call that is one JSON object may have its keys in any order."""
    before, brace, fields = calls.heads[0].rpartition("{")
    if calls.pairs or not (brace and NAME in fields and NAME not in before):
        return calls
    calls = replace(calls, around_object=Span(before, calls.tails[0].partition("}")[2]))
    if not calls.parallel and not atoms(calls.openings[0] + before):  # This is Llama 3's form.
        return replace(calls, openings=("", "<|python_tag|>"), separator=";")
    return calls


def _with_channels(form: ReplyFormat) -> ReplyFormat:
    """OpenAI's Harmony format lets the recipient stand before or after the channel."""
    recipient = f" to=functions.{NAME}"
    heads = [
        f"{first}{second}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for first, second in ((channel, recipient), (recipient, channel))
        for kind in (" <|constrain|>json", " json", " code", "")
    ]
    calls = replace(
        form.calls,
        heads=tuple(dict.fromkeys([*form.calls.heads, *heads])),
        after_content=f"<|end|>{_NEXT_MESSAGE}",
        separator=form.calls.separator or _NEXT_MESSAGE,
    )
    preamble = Span("<|channel|>commentary<|message|>", f"<|end|>{_NEXT_MESSAGE}")
    as_json = "<|channel|>final <|constrain|>json<|message|>"
    return replace(form, calls=calls, preamble=preamble, other_openings=(as_json,))
