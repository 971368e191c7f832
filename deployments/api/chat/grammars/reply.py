"""The grammar of a whole reply, in the model's own format."""

from collections.abc import Collection
from typing import Any

from deployments.api.chat.grammars.json_schema import check_size, json_term
from deployments.api.chat.grammars.lark import ANY_TEXT, Lark, either, in_regex, literal
from deployments.api.chat.grammars.pairs import PairGrammar
from deployments.api.chat.replies.format import ReplyFormat, Thinking
from deployments.api.chat.replies.markup import NAME, leading_space
from deployments.api.errors import ApiError

Function = dict[str, Any]

_GAP = r"/[ \n]{1,2}/?"
_HEADS = 2  # The template's own, and the commonest other. Each makes every step of parsing slower.


class ReplyGrammar:
    """Say which answers there can be, and then ask for the `source`."""

    def __init__(self, lark: Lark, form: ReplyFormat) -> None:
        self._lark, self._form = lark, form
        self._answers: list[str] = []

    def allow_json(self, term: str) -> None:
        lark, span = self._lark, self._form.content
        opening = lark.markup(span.open.strip() and span.open)
        self._answers.append(f"{opening} {lark.rule(term)} {lark.markup(span.close)}")

    def allow_calls(self, functions: Collection[Function], parallel: bool, text: bool) -> None:
        """With `text`, free text may come before the calls, or in their place."""
        lark, calls = self._lark, self._form.calls
        bodies = self._bodies(functions)
        closing = lark.markup(calls.closing)
        if parallel and calls.parallel:
            more = either(f"{lark.markup(calls.separator + lead)} {rest}" for lead, rest in bodies)
            closing = lark.rule(f"{more}* {closing}")
        for lead, rest in bodies:
            opening = calls.openings[0] + lead
            space = leading_space(opening) and f"{literal(leading_space(opening))}?"
            first = lark.past("", opening.lstrip()) if text else lark.markup(opening.lstrip())
            self._answers.append(f"{space} {first} {rest} {closing}")
        if text:
            self._allow_text([(lead, f"{rest} {closing}") for lead, rest in bodies])

    def source(self, thinking: Thinking) -> str:
        lark, span = self._lark, self._form.reasoning
        start = either(self._answers)
        if self._form.turn_end.strip():
            start += f" ({lark.markup(self._form.turn_end)})?"
        if span and thinking is not Thinking.OFF:
            thought = f"{lark.past(lark.text_without([span.close]), span.close.strip())} {_GAP}"
            if thinking is Thinking.OPTIONAL:
                opening = lark.markup(span.open.strip())
                thought = f"({_GAP if leading_space(span.open) else ''} {opening} {thought})?"
            start = f"{thought} {start}"
        return lark.source(start)

    def _allow_text(self, bodies: list[tuple[str, str]]) -> None:
        lark, form = self._lark, self._form
        after = form.calls.after_content
        leads = [] if after is None else [after + lead for lead, _ in bodies]
        allowed = ANY_TEXT
        if bare := lark.trigger(form.calls.openings[0] + bodies[0][0]):
            # That would begin a call. If a call is bare JSON, so would any object.
            allowed += rf" & ~/\s*{in_regex(bare[0] if bare[0] == '{' else bare)}(?s:.*)/"
        for span in dict.fromkeys([form.content, form.preamble]):
            opening = lark.markup(span.open.strip() and span.open)
            text = lark.text_without(leads, ANY_TEXT if opening else allowed)
            if span == form.content:
                closing = span.close and f"({lark.markup(span.close)})?"
                self._answers.append(f"{opening} {text} {closing}")
            if span == form.preamble:
                for lead, (_, rest) in zip(leads, bodies, strict=False):
                    self._answers.append(f"{opening} {lark.past(text, lead.lstrip())} {rest}")

    def _bodies(self, functions: Collection[Function]) -> list[tuple[str, str]]:
        """Return each head up to the function's name, with a rule for the rest of the call."""
        lark, calls = self._lark, self._form.calls
        schemas = list(map(arguments_schema, functions))
        arguments = []
        for function, schema in zip(functions, schemas, strict=True):
            lenient = not function.get("strict")
            if calls.pairs:
                grammar = PairGrammar(lark, calls.pairs, calls.tails[0], schema, lenient)
                arguments.append(grammar.arguments())
            else:
                arguments.append(lark.rule(json_term(schema, "tools", lenient)))
                check_size(lark.size, "tools")
        tail = either(lark.markup(each) or '""' for each in calls.tails)
        bodies = []
        for head in calls.heads[:_HEADS]:
            lead, slot, rest = head.partition(NAME)
            options = [
                f"{lark.markup(slot + rest, {NAME: literal(function['name'])})} {rule}"
                for function, rule in zip(functions, arguments, strict=True)
            ]
            bodies.append((lead, lark.rule(f"{either(options)} {tail}")))
        return bodies


def arguments_schema(function: Function) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema["type"] != "object":
        raise ApiError(f"The parameters of {function['name']!r} must be an object.", "tools")
    # A function would choke on an argument that it does not declare.
    declared, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(declared, dict)
        and isinstance(required, list)
        and all(str(name) in declared for name in required)
        and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    ):
        schema.setdefault("additionalProperties", False)
    return schema
