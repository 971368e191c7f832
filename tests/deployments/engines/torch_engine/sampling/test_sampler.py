import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from deployments.engines.scheduling.step import Result, Span
from deployments.engines.torch_engine.sampling import sampler
from deployments.engines.torch_engine.sampling.processors import built_in
from deployments.protocol import Request, Sampling
from tests.deployments.engines.torch_engine.spans import make_span

LOGITS = torch.tensor([0.15, 0.5, 0.0, 0.05, 0.3]).log() + 20


class Calls(list):
    """A processor that notes its calls, and changes nothing."""

    def apply(self, logits):
        self.append("apply")
        return logits

    def advance(self, token):
        self.append(token)


def run(method, logits, spans, processors=None):
    walks, row = [], 0
    for index, span in enumerate(spans):
        own = built_in(span.request) + (processors or {}).get(index, [])
        walks.append(sampler.Walk(span, row, own, Result()))
        row += span.num_outputs
    method(logits, walks)
    return [walk.result for walk in walks]


@pytest.fixture(params=["each", "together", pytest.param("cuda", marks=pytest.mark.gpu)])
def sample(request):
    method = sampler.sample_each if request.param == "each" else sampler.sample_together
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda logits, *args: run(method, logits.to(device), *args)


def draw(sample, sampling, positions, logits=LOGITS):
    spans = [make_span([0], start=position, sampling=sampling) for position in positions]
    return [result.tokens[0] for result in sample(logits.repeat(len(spans), 1), spans)]


@pytest.mark.parametrize(
    ("temperature", "top_p"), [(0, 1), (5e-324, 1), (1e-40, 0.5), (2e-6, 1), (1, 0), (2, 1e-300)]
)
def test_extreme_settings_give_the_top_token(sample, temperature, top_p):
    assert draw(sample, Sampling(temperature, top_p), range(20)) == [1] * 20


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [8, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1]),
        ({"top_k": 3}, [8, 4, 2]),
        ({"min_p": 0.3}, [8, 4]),
        ({"top_p": 0.8}, [8, 4, 2]),
        ({"top_k": 3, "top_p": 0.8}, [8, 4]),
    ],
)
def test_draws_follow_the_intended_distribution(sample, fields, weights):
    logits, sampling = (
        torch.tensor([8.0, 4, 2, 1, 1]).log(),
        Sampling(**{"temperature": 1} | fields),
    )
    counts = Counter(draw(sample, sampling, range(3000), logits))
    expected = [3000 * weight / sum(weights) for weight in weights]
    assert set(counts) == set(range(len(weights)))
    chi_squared = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected))
    assert chi_squared < {2: 10.83, 3: 13.82, 5: 18.47}[len(weights)]  # p = 0.001


def test_a_draw_depends_on_its_seed_and_position_alone(sample):
    sampling = Sampling(1.0, seed=7)
    together = draw(sample, sampling, range(40))
    assert together == [draw(sample, sampling, [position])[0] for position in range(40)]
    for seed in (8, 7 + 2**32, 2**63 - 1):
        assert together != draw(sample, Sampling(1.0, seed=seed), range(40))
    # Position 40 again, reached by a longer span, as after a preemption.
    assert sample(LOGITS[None], [make_span([0] * 40, sampling=sampling)])[0].tokens == together[-1:]


def test_a_failure_stays_in_its_row(sample):
    logits = LOGITS.repeat(10, 1)
    logits[[0, 3], 3], logits[[1, 4], 0], logits[[2, 5]] = math.nan, math.inf, -math.inf
    samplings = [Sampling()] * 3 + [Sampling(1.0, 0.9)] * 3 + [Sampling(math.nan)]
    requests = [Request("", [], [], 1, each, logprobs=1) for each in samplings + [Sampling()] * 3]
    raising, emptying = Calls(), Calls()
    raising.apply, emptying.apply = lambda logits: logits[10**6], lambda logits: logits[:0]
    spans = [Span(request, [0], 0, [], True) for request in requests]
    *failed, good = sample(logits, spans, {7: [raising], 8: [emptying]})
    assert all(result.error and not result.tokens for result in failed)
    assert (good.tokens, good.error) == ([1], None)
    assert sample(logits[:1], spans[:1], {0: [raising]})[0].error


def test_each_request_gets_the_log_probabilities_that_it_asks_for(sample):
    biased = Sampling(logit_bias={3: 100})
    asks = [(Sampling(), 2), (Sampling(), None), (biased, 0), (Sampling(), 1)]
    spans = [Span(Request("", [], [], 1, s, logprobs=n), [0], 0, [], True) for s, n in asks]
    results = sample(torch.stack([LOGITS, LOGITS, LOGITS, LOGITS.roll(1)]), spans)
    chances = [
        [(round(math.exp(p.value), 3), [token for token, _ in p.top]) for p in result.logprobs]
        for result in results
    ]
    assert chances == [[(0.5, [1, 4])], [], [(0.05, [])], [(0.5, [2])]]


def tree(request):
    """Every answer of three tokens out of two."""
    parents = [node // 2 for node in range(14)]
    return Span(request, [0], 0, [], True, drafts=[0, 1] * 7, parents=parents)


@pytest.mark.parametrize("fields", [{}, {"top_p": 0.8}, {"frequency_penalty": 1.0}], ids=str)
def test_a_tree_gives_what_plain_decoding_would(sample, fields):
    logits = torch.randn(8, 15, 2, generator=torch.Generator().manual_seed(0))
    requests = [
        Request("", [], [], 9, Sampling(1.0, seed=n, **fields), logprobs=1) for n in range(8)
    ]
    spies = {index: [Calls()] for index in (2, 5)}
    results = sample(logits.flatten(0, 1), [tree(request) for request in requests], spies)
    for index, (request, result) in enumerate(zip(requests, results, strict=True)):
        plain, node, processors = Result(), 0, built_in(request)
        bare = replace(request, sampling=replace(request.sampling, frequency_penalty=0))
        for start in range(4):
            span, plain.leaf = Span(bare, [0], start, [], True), node
            [step] = sample(logits[index, node, None], [span], {0: processors})
            plain.tokens += step.tokens
            plain.logprobs += step.logprobs
            node = 2 * node + 1 + step.tokens[0]
        assert result == plain
        for calls in spies.get(index, []):
            assert calls == [call for token in plain.tokens for call in ("apply", token)]


def test_a_walk_ends_at_a_stop_token_and_at_the_limit(sample):
    requests = [Request("", [0], [], 2), Request("", [0], [], 9, stop_tokens=frozenset({1}))]
    results = sample(torch.tensor([0.0, 1.0]).repeat(30, 1), [tree(each) for each in requests])
    assert results == [Result([1, 1], leaf=2), Result([1])]


def test_a_later_round_that_breaks_spares_those_who_have_their_tokens(monkeypatch):
    """Were it to raise, the engine would run the step again and advance processors twice."""
    draws = iter([sampler.draw_batch, lambda *_: 1 / 0])
    monkeypatch.setattr(sampler, "draw_batch", lambda *args: next(draws)(*args))
    spans, logits = [tree(Request("", [], [], 9))] * 2, torch.tensor([1.0, 0.0]).repeat(30, 1)
    plain, processed = run(sampler.sample_together, logits, spans, {1: [Calls()]})
    assert plain == Result([0] * 4, leaf=7)
    assert processed.error
