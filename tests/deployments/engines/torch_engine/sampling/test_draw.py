import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from deployments.engines.torch_engine.sampling import batch_draw
from deployments.engines.torch_engine.sampling.draw import draw
from deployments.protocol import Sampling

NUM_DRAWS = 3000


def row(size, spread=3):
    logits = spread * np.random.default_rng(size).standard_normal(size, dtype=np.float32)
    logits[::7] = -np.inf  # as a grammar leaves them
    return logits


@pytest.fixture(params=["each", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draws(request):
    """Draws at many positions: one at a time as on a CPU, or together on a device."""

    def each(logits, sampling, count=NUM_DRAWS):
        return [draw(logits, logits.max(), sampling, position) for position in range(count)]

    def together(logits, sampling, count=NUM_DRAWS):
        rows = torch.from_numpy(logits).to(request.param).expand(count, -1)
        return batch_draw.draw_batch(rows, [sampling] * count, range(count)).tolist()

    return each if request.param == "each" else together


def probabilities(logits, sampling):
    scores = torch.tensor(logits)[None].double() / sampling.temperature
    scores = MinPLogitsWarper(sampling.min_p)(None, scores)
    scores = TopKLogitsWarper(sampling.top_k or len(logits))(None, scores)
    return TopPLogitsWarper(sampling.top_p)(None, scores).softmax(dim=1)[0].numpy()


@pytest.mark.parametrize("size", [50, 1024, 3001])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0),
        Sampling(0.7, top_p=0.8, top_k=20),
        Sampling(2.0, top_k=3),
        Sampling(2.0, top_k=45),
        Sampling(2.0, top_p=0.3),
        Sampling(1.5, top_p=0.9, top_k=1000, min_p=0.05),
    ],
)
def test_tokens_come_as_often_as_transformers_would_give_them(draws, size, sampling):
    logits = row(size)
    expected = NUM_DRAWS * probabilities(logits, sampling)
    counts = np.bincount(draws(logits, sampling), minlength=size)
    assert len(counts) == size and not counts[expected == 0].any()
    is_common = expected >= 10
    counts, expected = ([*each[is_common], each[~is_common].sum()] for each in (counts, expected))
    assert all(abs(c - e) <= 4.5 * e**0.5 for c, e in zip(counts, expected, strict=True))
    assert np.array_equal(logits, row(size))


@pytest.mark.parametrize("sampling", [Sampling(1.0), Sampling(1.0, top_p=0.9, top_k=40)])
def test_rounding_changes_hardly_any_draw_even_from_a_flat_row(draws, sampling):
    logits = row(20_000, spread=0.5)
    rounded = logits + np.random.default_rng(0).normal(0, 1e-4, len(logits)).astype(np.float32)
    pairs = zip(draws(logits, sampling, 500), draws(rounded, sampling, 500), strict=True)
    assert sum(first != second for first, second in pairs) <= 2


def test_tokens_that_tie_at_the_cut_all_stay(draws):
    logits = np.zeros(1000, np.float32)
    logits[[5, 500, 999]] = 9
    for sampling in Sampling(1.0, top_k=2), Sampling(1.0, top_p=0.1):
        assert set(draws(logits, sampling, 60)) == {5, 500, 999}


def test_tokens_that_tie_at_top_k_count_towards_the_nucleus(draws):
    logits = np.log(np.array([4] + [1] * 6 + [0.5] * 20, np.float32))
    assert set(draws(logits, Sampling(1.0, top_p=0.5, top_k=2), 200)) == set(range(7))
    assert set(draws(logits, Sampling(1.0, top_p=0.35, top_k=2), 200)) == {0}


@pytest.mark.parametrize("rows_at_once", [3, 1000])
def test_a_row_gets_the_same_token_in_any_company(monkeypatch, rows_at_once):
    monkeypatch.setattr(batch_draw, "_LOGITS_AT_ONCE", rows_at_once * 700)
    kinds = [{}, {"top_k": 2}, {"top_k": 10**30}, {"top_p": 0.5}, {"min_p": 0.2}]
    kinds += [{"top_k": 50, "top_p": 0.7}, {"temperature": 0.0}]
    samplings = [Sampling(**{"temperature": 2.0, "seed": n} | kinds[n % 7]) for n in range(70)]
    logits = torch.randn(70, 700, generator=torch.Generator().manual_seed(0))
    alone = [batch_draw.draw_batch(logits[n, None], [samplings[n]], [n]).item() for n in range(70)]
    assert batch_draw.draw_batch(logits, samplings, range(70)).tolist() == alone
