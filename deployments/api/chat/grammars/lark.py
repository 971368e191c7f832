"""Builds a grammar rule by rule, and writes markup and free text in its terms."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import takewhile

from deployments.api.chat.replies.markup import (
    ID,
    INDEX,
    SLOTS,
    atoms,
    is_tag,
    leading_space,
)

ANY_TEXT = "/(?s:.*)/"

_SLOT_TERMS = {ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}


def literal(text: str) -> str:
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def in_regex(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


class Lark:
    def __init__(self, special_tokens: Callable[[], dict[str, int]]) -> None:
        """`special_tokens` are those that llguidance matches only by id, and never as text."""
        self._special_tokens = special_tokens
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self.size = 0

    def source(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in ({"start": start} | self._bodies).items()
        )

    def declare(self, prefix: str = "rule") -> str:
        """Return the name of a rule that is defined later, so that it can refer to itself."""
        name = f"{prefix}_{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body.strip() or '""'
        self.size += len(body)
        return name

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.declare(prefix), body)
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")

    def markup(self, markup: str, slots: dict[str, str] | None = None) -> str:
        """The lexer never goes back, so each atom stands alone. Options part between two."""
        terms, words = _SLOT_TERMS | (slots or {}), []
        for part in re.split(f"([{SLOTS}])", markup):
            if part in terms:
                words.append(terms[part])
            elif part:
                words.append(self.rule(" ".join(map(self._atom, self._atoms(part)))))
        return " ".join(words)

    def trigger(self, markup: str) -> str:
        """Return the least of `markup` that free text must not hold."""
        parts = self._atoms(markup.lstrip())
        if parts and (is_tag(parts[0]) or self._is_special(parts[0])):
            return parts[0]
        plain = takewhile(lambda atom: atom not in SLOTS and not self._is_special(atom), parts)
        return "".join(plain).rstrip()

    def text_without(self, markups: Iterable[str], text: str = ANY_TEXT, then: str = "") -> str:
        """`then` is a regular expression. Only with it behind is a trigger ruled out."""
        triggers = "|".join(in_regex(self.trigger(markup) or "\n") for markup in markups)
        if not triggers:
            return self.terminal(text)
        return self.terminal(f"({text}) & ~/(?s:.*)(?:{triggers}){then}(?s:.*)/")

    def past(self, text: str, markup: str, slots: dict[str, str] | None = None) -> str:
        """Join a terminal for free text to the markup that ends it. Else it would never end."""
        trigger = self.trigger(markup)
        joined = leading_space(markup) + ("" if self._is_special(trigger) else trigger)
        first = self.terminal(f"{text} {literal(joined) if joined else ''}") if text else ""
        if joined and not text:
            first = literal(joined)
        return f"{first} {self.markup(markup.removeprefix(joined), slots)}"

    def _atoms(self, markup: str) -> list[str]:
        return atoms(markup, [name for name in self._special_tokens() if name in markup])

    def _is_special(self, atom: str) -> bool:
        return atom in self._special_tokens()

    def _atom(self, atom: str) -> str:
        return f"<[{self._special_tokens()[atom]}]>" if self._is_special(atom) else literal(atom)
