"""The work that one HTTP request asks for, and what every route needs in order to do it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from deployments.api.admission import Budget
from deployments.api.deadlines import Deadlines
from deployments.api.openai.writers import Reply, Writer
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer
from deployments.api.validation import load_object
from deployments.api.workers import Workers
from deployments.protocol import (
    Engine,
    Request,
)

Route = Literal["chat", "completions"]


class Observer(Protocol):
    """Keeps the API's metrics. It is called on the event loop, so no method may block."""

    def first_token(self, seconds: float) -> None:
        """A request got its first tokens, this long after it arrived."""

    def next_tokens(self, seconds_each: float, count: int) -> None:
        """`count` more tokens came together, and share the time since the ones before."""

    def finished(self, route: Route, status: int, seconds: float) -> None:
        """A request ended: with 499 if its client left, and 500 if its stream broke."""


@dataclass(frozen=True)
class Choice:
    request: Request
    answer: Answer
    writer: Writer


@dataclass(frozen=True)
class Job:
    """A request that passed every check, and the means to answer it."""

    prompts: list[list[Choice]]  # the choices of each prompt
    reply: Reply
    stream: bool


@dataclass(frozen=True)
class Endpoint:
    route: Route
    build_job: Callable[[dict[str, Any], ServedModel, str], Job]

    def prepare(self, raw: bytes, model: ServedModel, request_id: str) -> Job:
        """Parse, template, tokenise and hash, or raise `ApiError`. Too slow for the event loop."""
        return self.build_job(load_object(raw), model, request_id)


async def _always_room() -> None:
    pass


@dataclass(frozen=True)
class Services:
    engine: Engine
    model: ServedModel
    observer: Observer
    deadlines: Deadlines = field(default_factory=Deadlines)
    budget: Budget = field(default_factory=Budget)
    # Raises `OverloadedError` if every queue is full, and waits if a replica has to start first.
    wait_for_room: Callable[[], Awaitable[None]] = _always_room
    workers: Workers = field(default_factory=Workers)
