"""The figures that a simulation and a live benchmark both report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Sample:
    """One request that was answered."""

    arrival_s: float
    ttft_s: float
    total_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def summarise(samples: Sequence[Sample]) -> dict[str, float]:
    """Summarise at least one sample."""
    ttfts = [sample.ttft_s for sample in samples]
    p50, p90, p99 = np.percentile(ttfts, [50, 90, 99]).tolist()
    seconds = max(s.arrival_s + s.total_s for s in samples) - min(s.arrival_s for s in samples)
    return {
        "requests": len(samples),
        "hit_rate": sum(s.cached_tokens for s in samples) / sum(s.prompt_tokens for s in samples),
        "ttft_mean_s": float(np.mean(ttfts)),
        "ttft_p50_s": p50,
        "ttft_p90_s": p90,
        "ttft_p99_s": p99,
        "output_tokens_per_s": sum(s.output_tokens for s in samples) / seconds,
    }
