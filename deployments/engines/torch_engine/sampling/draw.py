"""Draws one token from a row of logits, without sorting it and with few random numbers.

The draw is a race, in which each runner's weight is divided by its own noise. So rounding changes
only a near tie. Groups of tokens race first, and then the tokens of the winning group.
"""

import math

import numpy as np
from numpy.typing import NDArray

from deployments.protocol import Sampling

GROUP = 128  # tokens
HOTTEST = 1e30  # Keeps the divisor finite in float32.
_COLDEST = 1e-6  # Below this, float32 logits cannot tell a temperature from zero.

Floats = NDArray[np.float32]


def is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _COLDEST


def check(sampling: Sampling) -> None:
    if math.isnan(sampling.temperature) or math.isnan(sampling.top_p):
        raise ValueError("temperature and top_p must be numbers")


def draw(logits: Floats, highest: float, sampling: Sampling, position: int) -> int:
    """The noise depends on the seed and the `position` alone. `highest` is the largest logit."""
    check(sampling)
    if num_missing := -len(logits) % GROUP:
        logits = np.concatenate([logits, np.full(num_missing, -np.inf, np.float32)])
    # [groups, tokens]. Neighbours go to different groups, which numpy reduces quickest.
    table = logits.reshape(GROUP, -1).T
    num_groups, groups = len(table), np.arange(len(table))
    if 0 < sampling.top_k < len(logits):
        groups, table = _keep_top(table, sampling.top_k)
    weights = table - np.float32(highest)
    weights /= np.float32(min(sampling.temperature, HOTTEST))
    np.exp(weights, out=weights)  # The likeliest has 1.
    if sampling.min_p:
        weights *= weights >= sampling.min_p
    noise = np.random.default_rng(np.random.SeedSequence(sampling.seed, spawn_key=(position,)))
    sums = weights.sum(axis=1)
    nucleus = sampling.top_p * float(sums.sum())
    while True:
        row = int((sums / noise.standard_exponential(num_groups)[groups]).argmax())
        column = int((weights[row] / noise.standard_exponential(GROUP)).argmax())
        if sampling.top_p < 1:
            # If likelier tokens fill the nucleus, this one is outside it. Draw again among those.
            weights *= weights > weights[row, column]
            sums = weights.sum(axis=1)
            if 0 < float(sums.sum()) >= nucleus:
                continue
        return column * num_groups + int(groups[row])


def _keep_top(table: Floats, count: int) -> tuple[NDArray[np.intp], Floats]:
    """Return the groups that have one of the `count` highest logits, with all others masked."""
    # So many groups' peaks reach this floor, and hence at least so many logits do.
    peaks = table.max(axis=1)
    floor = np.partition(peaks, -count)[-count] if count <= len(peaks) else -np.inf
    groups = np.flatnonzero(peaks >= floor)
    table = table[groups]
    table[table < np.partition(table[table >= floor], -count)[-count]] = -np.inf
    return groups, table
