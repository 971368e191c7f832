"""The simulated cluster, and how a trace is played to it."""

from dataclasses import dataclass, field, replace
from typing import Literal

from cache.events import Source
from cache.options import CacheOptions
from cache.profile import Profile

ROUTERS = ("ray-prefix", "sglang", "dynamo", "llm-d", "lmetric")
AGENT_AWARE = ("thunderagent", "continuum", "smetric")
BASELINES = ("round-robin", *ROUTERS, *AGENT_AWARE)
# `warmslot-routing` is our choice of replica alone, run as a baseline is.
POLICIES = ("warmslot", "warmslot-routing", *BASELINES)
REPLICA_PARTS = ("leases", "learning", "pulls", "short-first")
PARTS = (*REPLICA_PARTS, "admission")


@dataclass(frozen=True)
class Scenario:
    policy: str = "warmslot"
    replicas: int = 8
    cache_tokens: int = 500_000  # this and the tiers are for each replica
    ram_tokens: int = 0
    disk_tokens: int = 0
    prefill_rate: float = 5500  # tokens a second, at the start of a prompt
    step_s: float = 0.02  # the shortest step
    copy_rate: float = 100_000  # tokens a second from a peer
    event_delay_s: float = 0.05
    speedup: float = 1  # of arrivals, or of thinking
    without: frozenset[str] = frozenset()  # parts of `warmslot` to leave out, for an ablation
    profile: Profile = field(default_factory=Profile)  # `prefill_rate` stands in for its `token_s`
    engine: Literal["torch", "vllm"] = "torch"
    max_batch_tokens: int = 2048
    max_running: int = 256
    ram_rate: float | None = None  # by default twice `copy_rate`
    disk_rate: float | None = None  # by default a quarter of it
    max_hold_s: float = 120
    cache_control_share: float = CacheOptions.cache_control_share
    equal_replicas: bool = False  # The baselines get our replicas.
    sessions: int = 0  # conversations that are kept going; 0 replays the trace's own times
    duration_s: float = 3000  # this and the rest are for a closed loop
    warm_up_s: float = 600
    max_think_s: float = 600
    seed: int = 0
    ingresses: int = 1  # for `warmslot`. Each request goes to one at random.

    @property
    def steps(self) -> Profile:
        return replace(self.profile, token_s=1 / self.prefill_rate)

    @property
    def copy_rates(self) -> dict[Source, float]:
        ram, disk = self.ram_rate or 2 * self.copy_rate, self.disk_rate or self.copy_rate / 4
        return {"ram": ram, "disk": disk, "peer": self.copy_rate}

    @property
    def overtakes(self) -> bool:
        """Say whether a short prompt can go before a long one that has begun."""
        return self.engine == "torch"

    @property
    def parts(self) -> frozenset[str]:
        if self.policy == "warmslot":
            return frozenset(PARTS) - self.without
        return frozenset(REPLICA_PARTS if self.equal_replicas else ())
