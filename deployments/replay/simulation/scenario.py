"""The simulated cluster."""

from dataclasses import dataclass

BASELINES = ("round-robin", "ray-prefix", "sglang", "dynamo", "llm-d", "lmetric")
# `warmslot-routing` is our choice of replica alone, run as a baseline is.
POLICIES = ("warmslot", "warmslot-routing", *BASELINES)


@dataclass(frozen=True)
class Scenario:
    policy: str = "warmslot"
    replicas: int = 8
    cache_tokens: int = 500_000  # this and the tiers are for each replica
    ram_tokens: int = 0
    disk_tokens: int = 0
    prefill_rate: float = 5500  # tokens a second
    step_s: float = 0.02  # the shortest step: one pass over the weights
    copy_rate: float = 100_000  # tokens a second from a peer; RAM gives twice that, disk a quarter
    event_delay_s: float = 0.05
    speedup: float = 1  # of arrivals
    without: frozenset[str] = frozenset()  # parts of `warmslot` to leave out, for an ablation
