"""What the API measures, for whoever keeps the metrics."""

from typing import Literal, Protocol

Route = Literal["chat", "completions"]


class Observer(Protocol):
    """Called on the event loop, so no method may block."""

    def first_token(self, seconds: float) -> None:
        """A request got its first tokens, this long after it arrived."""

    def next_tokens(self, seconds_each: float, count: int) -> None:
        """`count` more tokens came together, and share the time since the ones before."""

    def finished(self, route: Route, status: int, seconds: float) -> None:
        """A request ended: with 499 if its client left, and 500 if its stream broke."""
