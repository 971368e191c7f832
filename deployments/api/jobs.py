"""The work that one HTTP request asks for, and what every route needs in order to do it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self, TypeVar

from deployments.api.admission import Budget, Ticket
from deployments.api.chat_job import Turn
from deployments.api.credentials import Client
from deployments.api.deadlines import Deadlines
from deployments.api.errors import ApiError
from deployments.api.response_store import ResponseStore
from deployments.api.rewrites.detector import Detector
from deployments.api.rewrites.diagnostics import Comparison
from deployments.api.rewrites.tally import Tally
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer, Score
from deployments.api.validation import load_object
from deployments.api.workers import Workers
from deployments.protocol import Engine, FinishReason, Logprob, Request, Start, Tap

T = TypeVar("T")

Route = Literal["chat", "completions", "responses", "messages"]


class Observer(Protocol):
    """Keeps the API's metrics. It is called on the event loop, so no method may block."""

    def first_token(self, seconds: float) -> None:
        """A request got its first tokens, this long after it arrived."""

    def next_tokens(self, seconds_each: float, count: int) -> None:
        """`count` more tokens came together, and share the time since the ones before."""

    def finished(self, route: Route, status: int, seconds: float) -> None:
        """A request ended: with 499 if its client left, and 500 if its stream broke."""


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


class Replicas:
    """What the API asks of the replicas besides answers. These stand-ins have none to ask."""

    def find_place(self, request_id: str) -> Start | None:
        """Say where a request was sent. A replica itself says so only with the first token."""
        return None

    def tap(self, request_id: str, tap: Tap) -> None:
        """Offer a running request's further tokens to `tap`, where that can be done."""

    def is_quiet(self, replica_id: str) -> bool:
        """Say whether a replica may well be idle soon."""
        return False

    async def prefill_ahead(self, replica_id: str, request: Request, after: str) -> None:
        """Leave it the start of the prompt that will follow the request `after`."""

    def end_lease(self, replica_id: str, request_id: str) -> None:
        """Tell it, without waiting, that a request's conversation will not come back."""


@dataclass(frozen=True)
class Services:
    engine: Engine
    model: ServedModel
    observer: Observer
    deadlines: Deadlines = field(default_factory=Deadlines)
    budget: Budget = field(default_factory=Budget)
    check_room: Callable[[], None] = lambda: None  # raises `OverloadedError` if all queues are full
    workers: Workers = field(default_factory=Workers)
    responses: ResponseStore = field(default_factory=ResponseStore)
    replicas: Replicas = field(default_factory=Replicas)
    detector: Detector = field(default_factory=Detector)
    rewrites: Tally = field(default_factory=Tally)


@dataclass(frozen=True)
class Incoming:
    """An HTTP request whose body has been read."""

    id: str
    key: str  # that its client is known by
    client: Client
    raw: bytes
    services: Services
    ticket: Ticket

    async def work(self, work: Callable[[], T], more_bytes: int = 0) -> T:
        """Run on a worker thread. `more_bytes` is what the work reads beside the body."""
        return await self.services.workers.run(self.ticket, len(self.raw) + more_bytes, work)


@dataclass(frozen=True)
class Endpoint:
    route: Route
    # Returns the work that parses, templates, tokenises and hashes, and its bytes beside the body.
    prepare: Callable[[Incoming], Awaitable[tuple[Callable[[], Job], int]]]

    @classmethod
    def of(cls, route: Route, build: Callable[[dict[str, Any], ServedModel, str], Job]) -> Self:
        """Return an endpoint whose job follows from the body alone."""

        async def prepare(incoming: Incoming) -> tuple[Callable[[], Job], int]:
            model = incoming.services.model
            return lambda: build(load_object(incoming.raw), model, incoming.id), 0

        return cls(route, prepare)
