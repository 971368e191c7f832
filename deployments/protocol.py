"""What passes between the ingress and a replica: token ids, never text."""

from array import array
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, Protocol

from cache.chunks import Peer
from cache.events import Source
from cache.hashing import BlockHash
from cache.marks import Mark
from cache.shares import NO_TEAM, Team
from cache.slots import ending_of
from router.misses import Cause, Lookup
from router.slot_choice import Reason

FinishReason = Literal["stop", "length"]
# What broke the prefix of a conversation, and how. docs/rewrites.md says what each means.
Part = Literal["system", "tools", "messages", "template"]
Change = Literal[
    "edited",
    "added",
    "removed",
    "reordered",
    "dropped",
    "inserted",
    "branched",
    "history",
    "settings",
]


class EngineError(Exception):
    """An engine could not finish a request."""


class UnavailableError(EngineError):
    """No replica can take the request now."""


class GoneError(UnavailableError):
    """The replica had left before the request came."""


class SilentError(UnavailableError):
    """The replica did not answer in time. It may be frozen, or only busy."""


class OverloadedError(EngineError):
    """Every queue that could take the request is full."""


class InvalidRequestError(EngineError):
    """The engine refuses this request, for a reason that the ingress could not know."""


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
    # In llguidance's Lark. Once it is met, the answer ends in a stop token.
    grammar: str | None = None
    is_repeatable: bool = True  # If the client gave no seed, an engine need not use ours.


@dataclass(frozen=True, slots=True)
class Rewritten:
    """How a prompt broke the prefix of the one before it."""

    part: Part
    change: Change
    message: int | None  # as the client counts them
    num_tokens: int  # leading ones that would otherwise be cached

    @property
    def place(self) -> str:
        return self.part if self.message is None else f"{self.part}[{self.message}]"


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter, as the ingress has found it in its folder."""

    name: str
    digest: str  # of its content, which retraining changes
    num_bytes: int


@dataclass(frozen=True, slots=True)
class Request:
    id: str  # unique, and never a client's text
    prompt: Sequence[int]  # an array, which is far cheaper to copy and to send than a list
    hashes: list[BlockHash]  # of the prompt's whole blocks
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    salt: str = ""  # what `hashes` were rooted in: the client's salt, the team and the adapter
    logprobs: int | None = None  # report each token's log-probability, and so many alternatives
    prompt_logprobs: bool = False  # the same for the prompt; needs `logprobs`
    priority: int = 0  # lower goes first
    output: Sequence[int] = ()  # sent before a replica failed; the answer goes on after them
    follows: str | None = None  # the replica that has just run this prompt for another choice
    peer: Peer | None = None  # where to pull what the replica lacks
    was_admitted: bool = False  # by a replica that has since failed
    yield_s: float = 0  # It queues as if it had come so much later.
    call_marker: tuple[int, ...] = ()  # tokens that stand in a row in every tool call
    marks: tuple[Mark, ...] = ()
    rewritten: Rewritten | None = None
    adapter: Adapter | None = None
    team: Team = NO_TEAM
    is_urgent: bool = False  # Its team is quiet and has had little, so its prompt goes first.

    @property
    def is_new(self) -> bool:
        """Say whether its prompt is still to be counted."""
        return not (self.follows or self.output)

    @property
    def needs_room(self) -> bool:
        """Say whether a full queue refuses it. What the server has once accepted waits instead."""
        return self.is_new and not self.was_admitted

    def calls_tool(self, output: Sequence[int]) -> bool:
        marker, size = list(self.call_marker), len(self.call_marker)
        starts = (at for at, token in enumerate(output) if token == marker[0])
        return bool(marker) and any(list(output[at : at + size]) == marker for at in starts)

    def ending(self, output: Sequence[int]) -> int:
        return ending_of(len(output), self.calls_tool(output))


@dataclass(frozen=True, slots=True)
class Logprob:
    """Under the model's own distribution, before any processor or temperature."""

    value: float
    top: list[tuple[int, float]]  # the likeliest tokens, best first


class PackedLogprobs:
    """Rows of one width in flat arrays. As objects, they would take ten times the space."""

    def __init__(self, rows: Iterable[Logprob] = ()) -> None:
        self._own, self._top, self._tokens = array("d"), array("d"), array("I")
        self.extend(rows)

    def __len__(self) -> int:
        return len(self._own)

    def __iter__(self) -> Iterator[Logprob]:
        width, top = len(self._top) // max(1, len(self)), zip(self._tokens, self._top, strict=True)
        return (Logprob(value, list(islice(top, width))) for value in self._own)

    def extend(self, rows: Iterable[Logprob]) -> None:
        for row in rows:
            self._own.append(row.value)
            self._tokens.extend([token for token, _ in row.top])
            self._top.extend([value for _, value in row.top])


@dataclass(frozen=True, slots=True)
class PrefillReport:
    """An engine's report on a prompt that it has computed. It never leaves the replica."""

    found: dict[Source, int]  # prompt tokens that needed no computing, by where they came from
    lookup: Lookup = field(default_factory=Lookup)
    prompt_logprobs: PackedLogprobs | None = None  # from the second token on

    @property
    def cached_tokens(self) -> int:
        return sum(self.found.values())


@dataclass(frozen=True, slots=True)
class Start:
    """Where a request runs, and what it found there. Only `RequestLifecycle` makes one."""

    found: dict[Source, int]
    replica: str = ""
    slot: int | None = None
    reason: Reason = "none"  # why it got that slot
    missed: dict[Cause, int] = field(default_factory=dict)
    prompt_logprobs: PackedLogprobs | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(self.found.values())


@dataclass(slots=True)
class Delta:
    """The tokens that became ready since the last delta. A stop token is among them."""

    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # on the last delta only
    start: Start | None = None  # on the first delta from a replica
    logprobs: list[Logprob] = field(default_factory=list)  # one for each token, if asked for
    prefill: PrefillReport | None = None  # on the first delta from an engine, in place of `start`

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle would take several times as long, for each token."""
        return Delta, (self.tokens, self.finish_reason, self.start, self.logprobs)

    def absorb(self, later: "Delta") -> None:
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


# Takes an answer's plain tokens while its reader waits, and says whether that may go on waiting.
# The reader still gets them, with its next delta. Waking it for each token would double the cost.
Tap = Callable[[list[int]], bool]


class Engine(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Stream the answer, or raise `EngineError`. Closing the stream aborts the request."""
        ...
