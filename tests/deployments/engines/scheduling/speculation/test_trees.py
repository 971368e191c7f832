"""Trees through a real forward pass, against plain decoding."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cache.events import EventLog
from cache.eviction import Leases
from cache.pool import BlockPool
from deployments.engines.scheduling.speculation.trees import TreeStore, path_to
from deployments.engines.scheduling.step import Span, Step
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.protocol import Request
from tests.tiny_models import build_tiny_model

REQUEST = Request("", [], [], 100)


@dataclass
class Rooted:
    blocks: list
    num_computed: int


@pytest.fixture(
    scope="module", params=[{}, {"model_type": "mistral", "sliding_window": 4}], ids=str
)
def runner(request, tmp_path_factory):
    torch.set_num_threads(1)
    runner = ModelRunner(
        build_tiny_model(tmp_path_factory.mktemp("m"), **request.param), "cpu", "float32"
    )
    runner.allocate(128, 4)
    return runner


@st.composite
def trees(draw):
    size, is_chain = draw(st.integers(0, 10)), draw(st.booleans())
    parents = [n if is_chain else draw(st.integers(0, n)) for n in range(size)]
    tokens = st.integers(3, 127)
    context, drafts = (
        draw(st.lists(tokens, min_size=2, max_size=9)),
        [draw(tokens) for _ in parents],
    )
    return context, drafts, parents, draw(st.none() | st.integers(0, size))


@settings(max_examples=30)
@given(st.lists(trees(), min_size=1, max_size=4), st.data())
def test_any_subset_in_any_order_after_another_pass_has_the_kv_of_plain_decoding(
    runner, cases, data
):
    pool = BlockPool(128, EventLog(), Leases())
    sequences = {
        n: Rooted(pool.allocate(-(-(len(context) + len(drafts)) // 4)), len(context) - 1)
        for n, (context, drafts, _, _) in enumerate(cases)
    }
    stranger = Span(REQUEST, [5] * 7, 0, pool.allocate(2), False)
    prefills, spans = [], []
    for sequence, (context, drafts, parents, _) in zip(sequences.values(), cases, strict=True):
        prefills.append(Span(REQUEST, context[:-1], 0, sequence.blocks, False))
        spans.append(
            Span(
                REQUEST, context[-1:], len(context) - 1, sequence.blocks, True, (), drafts, parents
            )
        )
    runner.logits(Step(prefills))
    logits = runner.logits(Step([stranger, *spans])).split([span.num_outputs for span in spans])
    runner.logits(Step([stranger]))

    moved = []

    def move(sources, targets):
        moved.extend(sources)
        runner.kv.move(sources, targets)

    ids = data.draw(st.lists(st.sampled_from(list(sequences)), unique=True))
    TreeStore(sequences, pool, 4, move).commit(
        ids, [cases[n][2] for n in ids], [cases[n][3] for n in ids]
    )
    assert pool.num_in_use == 2 + sum(len(sequence.blocks) for sequence in sequences.values())
    paths = {n: path_to(*cases[n][2:]) for n in ids}
    assert len(moved) == sum(node != d for path in paths.values() for d, node in enumerate(path, 1))
    for n, path in paths.items():
        context, drafts, _, leaf = cases[n]
        tokens = context + [drafts[node - 1] for node in path]
        plain = Span(REQUEST, tokens, 0, pool.allocate(5), True)
        torch.testing.assert_close(
            logits[n][leaf or 0], runner.logits(Step([plain]))[0], atol=2e-4, rtol=0
        )
        assert len(sequences[n].blocks) == -(-len(tokens) // 4)
        ours, theirs = (
            runner.kv.read_blocks(blocks).flatten(1, 2)[:, : len(tokens)]
            for blocks in (sequences[n].blocks, plain.blocks)
        )
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("parents", "leaf"), [([1], 1), ([0, -1], 1), ([0], 2), ([0], -1)])
def test_a_malformed_tree_is_refused(parents, leaf):
    with pytest.raises(ValueError, match="node"):
        path_to(parents, leaf)
