"""What a router and a replica tell each other, and what one router tells the others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from cache.chunks import ChunkPlanner, Peer
from cache.events import Event, Tier
from cache.rates import Rates
from cache.shares import Team
from cache.slots import Lease
from router.history import Trail
from router.misses import Prediction


@dataclass(frozen=True, slots=True)
class Load:
    num_running: int = 0
    num_waiting: int = 0
    queue: tuple[range, ...] = ()  # the positions that each prompt has still to compute
    free_blocks: int = 0
    cached_blocks: int = 0
    used_blocks: int = 0
    exports: bool = True  # it can answer a pull from its device, and not only from its tiers
    context_tokens: int = 0  # of all its requests: about what a step reads once they all decode
    deferred: tuple[range, ...] = ()  # like `queue`, for the prompts that let all others go first
    adapters: frozenset[str] = frozenset()  # the digests of those that it need not load
    # Like `queue`, for each team's requests that the engine has not got yet. These delay only their
    # own team. They count in `num_waiting`.
    gated: Mapping[Team, tuple[range, ...]] = field(default_factory=dict)
    team_blocks: Mapping[Team, int] = field(default_factory=dict)  # leased or in use

    @property
    def queued_tokens(self) -> int:
        return sum(map(len, chain(self.queue, self.deferred, *self.gated.values())))


@dataclass(frozen=True, slots=True)
class Update:
    """A replica's news, as of one moment."""

    seq: int
    events: Sequence[Event]
    is_snapshot: bool  # the events start from nothing
    load: Load
    rates: Rates
    capacity: int  # the blocks in its largest tier that is quicker than computing
    num_leases: int
    now: float  # on the replica's clock, which its slots' times refer to
    planner: ChunkPlanner | None  # the shape of its model's KV, in a snapshot
    num_warm: int = 0  # the blocks of conversations that are running, or are due back
    num_marked: int = 0  # the blocks that clients have asked it to keep
    checksums: Mapping[Tier, Sequence[int]] = field(default_factory=dict)  # after a `Repair`


@dataclass(frozen=True, slots=True)
class Repair:
    """Asks for the checksums of the device and of RAM. The disk may hold millions of keys."""

    buckets: Mapping[Tier, Collection[int]] = field(default_factory=dict)  # to list afresh


@dataclass(frozen=True, slots=True)
class Proposal:
    """What the router knew when it picked a replica. The replica has the last word."""

    slot: int | None = None
    num_common: int = 0  # leading blocks that other conversations share
    peer: Peer | None = None  # who has more of the prompt
    prediction: Prediction = field(default_factory=Prediction)
    leases: tuple[Lease, ...] = ()  # as learned, for each way in which an answer can end
    yield_s: float = 0  # It queues as if it had come so much later.


@dataclass(frozen=True, slots=True)
class Arrived:
    request_id: str
    trail: Trail  # from a little before the prompt's new blocks
    num_tokens: int
    prefill_s: tuple[float, float] | None  # as predicted, and if nothing were cached


@dataclass(frozen=True, slots=True)
class Held:
    request_id: str
    priority: int
    work_s: float
    num_needed: int  # blocks


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """It was held, and its client has left."""

    request_id: str


@dataclass(frozen=True, slots=True)
class Placed:
    request_id: str
    replica_id: str
    work: range  # the positions that it will compute
    yields: bool


@dataclass(frozen=True, slots=True)
class Forgotten:
    """The caches have been cleared."""


@dataclass(frozen=True, slots=True)
class Ended:
    request_id: str
    num_output: int
    ending: int


News = Arrived | Held | Withdrawn | Placed | Ended | Forgotten
