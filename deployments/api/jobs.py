"""The work that one HTTP request asks for, and what every route needs in order to do it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self, TypeVar

from cache.shares import Team
from deployments.api.admission import Budget, Ticket
from deployments.api.backends import Backend, Selection, Unloaded
from deployments.api.chat_job import Turn
from deployments.api.credentials import Client
from deployments.api.deadlines import Deadlines
from deployments.api.errors import ApiError
from deployments.api.response_store import ResponseStore
from deployments.api.rewrites.diagnostics import Comparison
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer, Score
from deployments.api.validation import load_object
from deployments.api.workers import Workers
from deployments.protocol import FinishReason, Logprob, Request, Start

T = TypeVar("T")

Route = Literal["chat", "completions", "responses", "messages"]


@dataclass(frozen=True)
class Outcome:
    """How a request ended."""

    route: Route
    status: int  # 499 if its client left, and 500 if its stream broke
    seconds: float
    model: str  # empty if it was refused before that was known
    team: Team


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt
    written_tokens: int  # of the prompt: computed, and in blocks that a later request can use
    output_tokens: int
    comparison: Comparison | None = None  # if the client has asked for one


class Writer(ABC):
    """Writes one choice in a dialect, with `keep` and then `whole`, or else as events.

    A list of strings is JSON in pieces. Long pieces are shared, and never joined.
    """

    def score_prompt(self, logprobs: Iterable[Logprob], hold: Callable[[int], None]) -> None:
        """Write the prompt's log-probabilities, once for all its choices. It can take seconds."""
        raise NotImplementedError("only a completion echoes its prompt")

    @abstractmethod
    def keep(self, text: str, scores: Sequence[Score]) -> int:
        """Add to a reply that is not streamed, and return the bytes that this takes."""

    @abstractmethod
    def whole(self, reason: FinishReason) -> list[str]: ...

    def opening_events(self) -> list[str]:
        return []

    @abstractmethod
    def events(self, text: str, scores: Sequence[Score]) -> str: ...

    @abstractmethod
    def closing_events(self, reason: FinishReason) -> str: ...


class Reply(ABC):
    """Writes what surrounds the choices in a dialect."""

    @abstractmethod
    def body(self, choices: list[list[str]], usage: Usage) -> list[str]: ...

    @abstractmethod
    def first_events(self, usage: Usage) -> list[str]:
        """If the stream begins with a long wait, `usage` is still all zeros."""

    @abstractmethod
    def keep_alive(self) -> list[str]: ...

    @abstractmethod
    def last_events(self, usage: Usage) -> list[str]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> list[str]: ...


@dataclass(frozen=True)
class Choice:
    request: Request
    answer: Answer
    writer: Writer


class Followup:
    """Ties a job's first choice to the other turns of its conversation. A completion has none."""

    headers: Mapping[str, str] = {}

    def begin(self) -> None:
        pass

    def compare(self, start: Start) -> Comparison | None:
        return None

    def end(self, start: Start, answer: Answer) -> None:
        """Its prompt has been computed, and its answer has ended or was broken off."""


@dataclass(frozen=True)
class Job:
    """A request that passed every check, and the means to answer it."""

    prompts: list[list[Choice]]  # the choices of each prompt
    reply: Reply
    stream: bool
    turn: Turn | None = None  # of a conversation, until it has been given its `followup`
    followup: Followup = field(default_factory=Followup)


@dataclass(frozen=True)
class Services:
    backends: Sequence[Backend | Unloaded]
    count: Callable[[Outcome], None] = lambda outcome: None
    deadlines: Deadlines = field(default_factory=Deadlines)
    budget: Budget = field(default_factory=Budget)
    workers: Workers = field(default_factory=Workers)
    responses: ResponseStore = field(default_factory=ResponseStore)


@dataclass(frozen=True)
class Incoming:
    """An HTTP request whose body has been read."""

    id: str
    key: str  # that its client is known by
    client: Client
    raw: bytes
    services: Services
    selection: Selection
    ticket: Ticket

    async def work(self, work: Callable[[], T], more_bytes: int = 0) -> T:
        """Run on a worker thread. `more_bytes` is what the work reads beside the body."""
        return await self.services.workers.run(self.ticket, len(self.raw) + more_bytes, work)

    def read(self) -> tuple[dict[str, Any], ServedModel]:
        """Return the body, and the model that it names. Call this on a worker thread."""
        data = load_object(self.raw)
        return data, self.selection.choose(data.get("model"))


@dataclass(frozen=True)
class Endpoint:
    route: Route
    # Returns the work that parses, templates, tokenises and hashes, and its bytes beside the body.
    prepare: Callable[[Incoming], Awaitable[tuple[Callable[[], Job], int]]]

    @classmethod
    def of(cls, route: Route, build: Callable[[dict[str, Any], ServedModel, str], Job]) -> Self:
        """Return an endpoint whose job follows from the body alone."""

        def work(incoming: Incoming) -> Job:
            data, model = incoming.read()
            incoming.selection.check_room()
            return build(data, model, incoming.id)

        async def prepare(incoming: Incoming) -> tuple[Callable[[], Job], int]:
            return partial(work, incoming), 0

        return cls(route, prepare)
