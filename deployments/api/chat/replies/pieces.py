"""The pieces that a reply is read into, whatever its format."""

import secrets
import string
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

SHORT_ID_LENGTH = 9


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int
    id: str | None  # on a call's first piece only, like the name
    name: str | None
    arguments: str  # a fragment of JSON


Piece = Content | Reasoning | ToolCall


class Parser(Protocol):
    """Gives the same parts however the text is cut."""

    @property
    def has_tool_calls(self) -> bool: ...

    def feed(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]:
        """Return what was held back in case it became markup."""


def is_short_id(call_id: str) -> bool:
    """Mistral's templates refuse any other id."""
    return len(call_id) == SHORT_ID_LENGTH and call_id.isascii() and call_id.isalnum()


class CallIds:
    """Gives each call an id that is new to its conversation, and that the template takes back."""

    def __init__(self, short: bool = False, earlier: Collection[str] = ()) -> None:
        self._short, self._earlier = short, earlier
        self._given: set[str] = set()

    def next(self, written: str | None = None) -> str:
        """Prefer the id that the model has `written`, since then its call stays cached."""
        is_new = written not in self._earlier and written not in self._given
        if written and is_new and (is_short_id(written) or not self._short):
            self._given.add(written)
            return written
        if not self._short:
            return f"call_{secrets.token_hex(12)}"
        alphabet = string.ascii_letters + string.digits
        return "".join(secrets.choice(alphabet) for _ in range(SHORT_ID_LENGTH))


def join(pieces: list[Piece]) -> tuple[str, str, list[ToolCall]]:
    """Return a whole reply's reasoning, content and calls."""
    reasoning = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
    content = "".join(piece.text for piece in pieces if isinstance(piece, Content))
    by_call: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        if isinstance(piece, ToolCall):
            by_call.setdefault(piece.index, []).append(piece)
    calls = [
        ToolCall(index, parts[0].id, parts[0].name, "".join(part.arguments for part in parts))
        for index, parts in by_call.items()
    ]
    return reasoning, content, calls
