"""What passes between the API and an engine: token ids, never text."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from prometheus_client.core import Metric

from cache.chunks import Chunk, Peer
from cache.events import Source
from cache.hashing import BlockHash
from cache.tiers.store import ChunkStore
from router.messages import Load
from router.misses import Cause, Findings
from router.slot_choice import Reason

FinishReason = Literal["stop", "length"]


class EngineError(Exception):
    """An engine could not finish a request."""


class UnavailableError(EngineError):
    """No replica can take the request now."""


class GoneError(UnavailableError):
    """The replica had left before the request came."""


class OverloadedError(EngineError):
    """Every queue that could take the request is full."""


class InvalidRequestError(EngineError):
    """The engine refuses this request, for a reason that the ingress could not know."""


class UnsupportedModelError(ValueError):
    """The model needs something that the engine does not implement. The message names it."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """The fields mean what they do in vLLM. Every default leaves the model's logits alone."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    seed: int = 0  # in [0, 2**63); with a token's position, it fixes the draw
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # before any of the request's stop tokens can come
    grammar: str | None = (
        None  # in llguidance's Lark; the answer ends in a stop token once it is met
    )


@dataclass(frozen=True, slots=True)
class Request:
    id: str  # unique, and never a client's text
    prompt: list[int]
    hashes: list[BlockHash]  # of the prompt's whole blocks
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    salt: str = ""  # what `hashes` were rooted in
    logprobs: int | None = None  # report each token's log-probability, and so many alternatives
    prompt_logprobs: bool = False  # the same for the prompt; needs `logprobs`
    priority: int = 0  # lower goes first
    output: Sequence[int] = ()  # sent before a replica failed; the answer goes on after them
    follows: str | None = None  # the replica that has just run this prompt for another choice
    peer: Peer | None = None  # where to pull what the replica lacks

    @property
    def is_new(self) -> bool:
        """Say whether its prompt is still to be admitted and counted."""
        return not (self.follows or self.output)


def fit(request: Request, max_context: int) -> Request:
    """Cut the answer short on a replica that has less room than the ingress assumed."""
    room = max_context - len(request.prompt)
    if room < 1:
        raise InvalidRequestError(f"This replica's maximum context length is {max_context} tokens.")
    if room <= len(request.output):
        raise EngineError(f"The answer has outgrown this replica's {max_context} tokens.")
    return replace(request, max_tokens=min(request.max_tokens, room))


@dataclass(frozen=True, slots=True)
class Logprob:
    """Under the model's own distribution, before any processor or temperature."""

    value: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


@dataclass(slots=True)
class Start:
    """Where a request runs, and what it found there."""

    found: dict[Source, int]  # prompt tokens that needed no computing, by where they came from
    findings: Findings = field(default_factory=Findings)
    # The replica adds the next four.
    replica: str = ""
    slot: int | None = None
    reason: Reason = "none"
    missed: dict[Cause, int] = field(default_factory=dict)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from the second token on

    @property
    def cached_tokens(self) -> int:
        return sum(self.found.values())


@dataclass(slots=True)
class Delta:
    """The tokens that became ready since the last delta. A stop token is among them."""

    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # on the last delta only
    start: Start | None = None  # on the first delta only
    logprobs: list[Logprob] = field(default_factory=list)  # one for each token, if asked for

    def absorb(self, later: "Delta") -> None:
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


class Engine(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Stream the answer, or raise `EngineError`. Closing the stream aborts the request."""
        ...


class LocalEngine(Engine, Protocol):
    """An engine in this process, as its replica sees it."""

    max_context: int
    store: ChunkStore
    stall_seconds: float  # without a step, after which it is taken to hang

    @property
    def num_preemptions(self) -> int: ...

    @property
    def num_waiting(self) -> int: ...

    def load(self) -> Load: ...

    def own_metrics(self) -> list[Metric]:
        """Return the metrics that the engine keeps under its own names."""
        ...

    async def export(self, chunk: Chunk) -> bytes | None:
        """Return a chunk straight from the device, if the engine can."""
        ...

    async def clear(self) -> None:
        """Forget what the device has cached."""
        ...

    async def check_health(self) -> None:
        """Raise if the engine can no longer serve."""
        ...

    def close(self) -> None: ...
