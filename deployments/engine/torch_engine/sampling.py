"""From logits to tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deployments.engine.interface import Sampling
from deployments.engine.step import Result, Span

_COLDEST = 1e-6  # Below this, float32 logits cannot tell a temperature from zero.
_HOTTEST = 1e30  # Keeps the divisor finite in float32.


def sample(logits: Tensor, spans: Sequence[Span]) -> list[Result]:
    """Choose each span's next token from its row of logits. A bad row fails alone."""
    peaks, tokens = _peaks(logits)
    results: list[Result] = []
    for row, span in enumerate(spans):
        sampling = span.request.sampling
        if not math.isfinite(peaks[row]):  # A NaN anywhere in the row is its peak.
            results.append(Result(error="the model produced logits that are not finite"))
        elif sampling.temperature < _COLDEST or sampling.top_p <= 0:
            results.append(Result([tokens[row]]))
        else:
            position = span.start + len(span.tokens)
            try:
                results.append(Result([_draw(logits[row] - peaks[row], sampling, position)]))
            except ValueError as error:
                results.append(Result(error=f"sampling failed: {error}"))
    return results


def _peaks(logits: Tensor) -> tuple[list[float], list[int]]:
    if logits.is_cpu:  # numpy's argmax is vectorised, and torch's is not.
        array = logits.numpy()
        best = array.argmax(axis=1)
        return array[np.arange(len(best)), best].tolist(), best.tolist()
    peaks, tokens = logits.max(dim=1)
    return peaks.tolist(), tokens.tolist()


def _draw(logits: Tensor, sampling: Sampling, position: int) -> int:
    """Draw by a race: each token has its own noise, so rounding changes only a near tie."""
    if math.isnan(sampling.temperature) or math.isnan(sampling.top_p):
        raise ValueError("temperature and top_p must be numbers")
    probabilities = (logits / min(sampling.temperature, _HOTTEST)).softmax(dim=0)
    seed = np.random.SeedSequence(sampling.seed, spawn_key=(position,)).generate_state(1, np.uint64)
    generator = torch.Generator(logits.device).manual_seed(int(seed[0]))
    uniform = torch.rand(len(logits), generator=generator, device=logits.device)
    scores = probabilities / uniform.clamp_(min=1e-30).log_().neg_()
    if sampling.top_p >= 1:
        return int(scores.argmax())
    nucleus = _nucleus(probabilities, sampling.top_p)
    return int(nucleus[scores[nucleus].argmax()])


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Return the fewest likeliest tokens whose probabilities reach `top_p`."""
    # The tokens under this floor hold less than 1 - top_p together, so they need no sorting.
    floor = 0.5 * (1 - top_p) / len(probabilities)
    candidates = (probabilities >= floor).nonzero()[:, 0]
    ranked, order = probabilities[candidates].sort(descending=True, stable=True)
    return candidates[order[: int((ranked.cumsum(dim=0) < top_p).sum()) + 1]]
