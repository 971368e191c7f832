import math

import pytest
import torch

from deployments.engines.scheduling.step import Result
from deployments.engines.torch_engine.sampling.sampler import emit, find_peaks
from deployments.protocol import Sampling
from tests.deployments.engines.torch_engine.spans import make_span

LOGITS = torch.tensor([0.15, 0.5, 0.0, 0.05, 0.3]).log() + 20


def sample(logits, spans):
    results = [Result() for _ in spans]
    for row, peak, span, result in zip(logits, find_peaks(logits), spans, results, strict=True):
        try:
            emit(row, peak, span.request, [], span.start + len(span.tokens), result)
        except ValueError as error:
            result.error = str(error)
    return results


def draw(sampling, positions):
    spans = [make_span([0], start=position, sampling=sampling) for position in positions]
    return [result.tokens[0] for result in sample(LOGITS.repeat(len(spans), 1), spans)]


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(0, 1), (5e-324, 1), (1e-40, 0.5), (2e-6, 1), (1, 0), (2, 1e-300)]
)
def test_extreme_settings_give_the_top_token(temperature, top_p):
    assert draw(Sampling(temperature, top_p), range(20)) == [1] * 20


def test_a_draw_depends_on_its_seed_and_position_alone():
    sampling = Sampling(1.0, seed=7)
    together = draw(sampling, range(40))
    assert together == [draw(sampling, [position])[0] for position in range(40)]
    for seed in (8, 7 + 2**32, 2**63 - 1):
        assert together != draw(Sampling(1.0, seed=seed), range(40))
    # Position 40 again, reached by a longer span, as after a preemption.
    assert sample(LOGITS[None], [make_span([0] * 40, sampling=sampling)])[0].tokens == together[-1:]


def test_a_failure_stays_in_its_row():
    logits = LOGITS.repeat(5, 1)
    logits[0, 3], logits[1, 0], logits[2] = math.nan, math.inf, -math.inf
    spans = [make_span([0]) for _ in range(5)]
    spans[3] = make_span([0], sampling=Sampling(math.nan))
    *failed, good = sample(logits, spans)
    assert all(result.error and not result.tokens for result in failed)
    assert (good.tokens, good.error) == ([1], None)
