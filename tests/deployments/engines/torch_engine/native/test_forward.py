import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from deployments.engines.scheduling.step import MAX_DRAFTS, Step
from deployments.engines.torch_engine.batch import Batch
from deployments.engines.torch_engine.native import plan
from deployments.engines.torch_engine.native.trial import matches_torch
from tests.deployments.engines.torch_engine.model.test_llama import (
    MODELS,
    QWEN_WINDOW,
    assert_matches_transformers,
)
from tests.deployments.engines.torch_engine.native.conftest import HOSTED, LOADED, built_for
from tests.deployments.engines.torch_engine.spans import make_span, ragged_logits, random_prompts
from tests.tiny_models import build_tiny_model, load_reference

TOLERANCE = 0.03  # for float16 weights and KV, on logits that spread over about 10
SHAPES = {
    "groups of 7": (
        "llama",
        {"num_attention_heads": 7, "num_key_value_heads": 1, "hidden_size": 112},
    ),
    "groups of 3": ("qwen3", {"num_attention_heads": 6, "head_dim": 80, "vocab_size": 131}),
    "largest head": ("qwen3", {"head_dim": 256, "num_hidden_layers": 1}),
}


def scrambled_cache(runner, num_blocks, block_size):
    """Return shuffled blocks that are full of NaN, so that reading an unwritten row shows."""
    runner.allocate(num_blocks, block_size)
    free = random.Random(0).sample(range(num_blocks), num_blocks)
    runner.kv.write_blocks(free, runner.kv.read_blocks(free).fill_(torch.nan))
    return free


@torch.no_grad()
def assert_next_logits(reference, texts, logits):
    expected = torch.stack([reference(torch.tensor([text])).logits[0, -1] for text in texts])
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)


@built_for([*LOADED, *HOSTED])
def test_a_build_passes_its_trial(library):
    assert matches_torch(library, is_quantised=True)


@built_for(HOSTED)
@pytest.mark.parametrize("seed", range(4))
def test_models_of_random_shapes_give_the_logits_of_transformers(
    tmp_path, library, native_runner, seed
):
    rng, unit = random.Random(seed), max(8, library.lanes)
    kv_heads, group = rng.randint(1, 2), rng.randint(1, 5)
    build_tiny_model(
        tmp_path,
        "qwen3",
        num_hidden_layers=2,
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * group,
        head_dim=unit * rng.randint(1, 5),
        hidden_size=unit * rng.randint(2, 5),
        intermediate_size=unit * rng.randint(1, 7),
        vocab_size=rng.randint(128, 200),
        **QWEN_WINDOW,
    )
    prompts, reference = random_prompts(1, *rng.sample(range(20, 90), 2)), load_reference(tmp_path)
    rows = ragged_logits(native_runner(tmp_path), prompts, 2 ** rng.randint(0, 5), (1, 1, 2, 7, 50))
    texts, logits = zip(*((prompts[i][: at + 1], row) for i, at, row in rows), strict=True)
    assert_next_logits(reference, texts, torch.stack(logits))


@built_for(LOADED)
@pytest.mark.parametrize("name", MODELS | SHAPES)
def test_ragged_batches_give_the_logits_of_transformers(tmp_path, library, native_runner, name):
    model_type, config = (MODELS | SHAPES)[name]
    if config.get("head_dim", 16) < library.lanes:
        config = config | {"head_dim": library.lanes}
    build_tiny_model(tmp_path, model_type, **config)
    assert_matches_transformers(tmp_path, native_runner(tmp_path), TOLERANCE)


@pytest.mark.parametrize("block_size", [1, 2, 64, 512])
def test_the_block_size_changes_nothing(tmp_path, native_runner, block_size):
    runner = native_runner(build_tiny_model(tmp_path, num_hidden_layers=2))
    assert_matches_transformers(tmp_path, runner, TOLERANCE, block_size=block_size)


@built_for([*LOADED, *HOSTED])
@pytest.mark.parametrize("window", [{}, QWEN_WINDOW | {"sliding_window": 4}])
def test_trees_over_shared_prefixes_see_only_their_own_past(
    tmp_path, native_runner, monkeypatch, window
):
    monkeypatch.setattr(plan, "_KEYS_FOR_ONE", 50)
    monkeypatch.setattr(plan, "_KEYS_FOR_MANY", 50)
    runner = native_runner(build_tiny_model(tmp_path, "qwen2", **window))
    rng, free = random.Random(0), scrambled_cache(runner, 500, 4)
    [trunk], trunk_blocks = random_prompts(160), [free.pop() for _ in range(40)]
    runner.logits(Step([make_span(trunk, trunk_blocks)]))
    spans, texts = [], []
    # the blocks that it shares, the tokens of its own, and its drafts
    cases = [
        (40, 0, 0),
        (40, 3, 5),
        (40, 9, 0),
        (20, 2, MAX_DRAFTS),
        (21, 0, 1),
        (3, 1, 0),
        (0, 0, 9),
    ]
    for shared, own, count in cases:
        text = trunk[: 4 * shared] + rng.choices(range(128), k=own + 1)
        blocks = trunk_blocks[:shared] + [free.pop() for _ in range(12)]
        if own:
            runner.logits(Step([make_span(text[4 * shared : -1], blocks, 4 * shared)]))
        drafts = rng.choices(range(128), k=count)
        parents = [rng.randint(max(0, node - 3), node) for node in range(count)]
        span = make_span(text[-1:], blocks, len(text) - 1)
        spans.append(replace(span, drafts=drafts, parents=parents))
        paths = [text]
        for draft, parent in zip(drafts, parents, strict=True):
            paths.append([*paths[parent], draft])
        texts += paths
    spans.append(make_span(trunk[:37], free))
    assert_next_logits(load_reference(tmp_path), [*texts, trunk[:37]], runner.logits(Step(spans)))


@built_for([*LOADED, *HOSTED])
@pytest.mark.parametrize("kv", ["outliers", "all alike", "largest", "zeros"])
def test_attention_in_integers_is_as_exact_as_in_floats(tmp_path, native_runner, kv):
    """A token alone attends in floats, and one of a prompt in 16-bit integers."""
    runner = native_runner(build_tiny_model(tmp_path, "qwen3", num_hidden_layers=1, head_dim=64))
    runner.allocate(5, 32)
    rows = runner.kv.read_blocks(range(5)).normal_(generator=torch.Generator().manual_seed(0))
    if kv == "outliers":  # as Qwen2's biases give
        rows[..., :2, 7] += 300
        rows[..., 2:, 9] *= 30
    else:
        rows.fill_({"all alike": -3, "largest": 65504, "zeros": 0}[kv])
    runner.kv.write_blocks(range(5), rows)
    prompt = replace(make_span([5, 6], range(5), 140), targets=[6, 7])
    among_others = runner.logits(Step([prompt]))[-1]
    [alone] = runner.logits(Step([make_span([6], range(5), 141)]))
    torch.testing.assert_close(among_others, alone, atol=0.01, rtol=0)


@built_for(LOADED)
def test_later_tokens_change_no_bit_of_earlier_ones(tmp_path, native_runner):
    runner = native_runner(build_tiny_model(tmp_path))
    runner.allocate(16, 4)
    start, *ends = random_prompts(40, 20, 20)
    spans = [replace(make_span(start + end, range(16)), targets=[0] * 60) for end in ends]
    first, second = (runner.logits(Step([span])) for span in spans)
    assert torch.equal(first[:40], second[:40])
    assert not torch.equal(first[40], second[40])


def test_each_shared_key_is_read_once(tmp_path, native_runner):
    runner = native_runner(build_tiny_model(tmp_path))
    runner.allocate(100, 16)
    tables = [[*range(20), 50], [*range(20), 51], [*range(10), *range(60, 71)]]
    batch = Batch([make_span([1], table, 320) for table in tables], runner.kv, 128)
    jobs = plan.Plan(batch, 16, 32, None, False).jobs
    assert sum(job.end - job.first for job in jobs) == 30 * 16 + 3


def decode(runner, threads):
    torch.set_num_threads(threads)
    runner.allocate(40, 4)
    [prompt], blocks = random_prompts(100), range(40)
    rows = [runner.logits(Step([make_span(prompt, blocks)]))]
    rows += [runner.logits(Step([make_span([i], blocks, 100 + i)])) for i in range(30)]
    return torch.cat(rows)


@built_for(LOADED)
def test_threads_change_no_bit_even_with_two_models_at_once(tmp_path, native_runner):
    runners = [native_runner(build_tiny_model(tmp_path)) for _ in range(2)]
    expected = decode(runners[0], 1)
    with ThreadPoolExecutor(2) as pool:
        for threads in (4, 2, 3):
            for logits in pool.map(decode, runners, [threads] * 2):
                assert torch.equal(logits, expected)


def test_threads_sleep_between_requests(tmp_path, native_runner):
    decode(native_runner(build_tiny_model(tmp_path)), 3)
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.005:
            return
    pytest.fail("the process kept using the CPU")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [128]}, "outside a vocabulary"),
        ({"tokens": [-1]}, "outside a vocabulary"),
        ({"tokens": []}, "needs a token"),
        ({"start": -1}, "at least 0"),
        ({"start": 8}, "cannot hold"),
        ({"blocks": [0, 4]}, "outside a cache"),
        ({"blocks": [-1, 1]}, "outside a cache"),
        ({"drafts": [128], "parents": [0]}, "outside a vocabulary"),
        ({"drafts": [1] * 3, "parents": [0] * 3}, "cannot hold"),
        ({"drafts": [1], "parents": [1]}, "parent of node 1"),
        ({"drafts": [1], "parents": []}, "each with a parent"),
        ({"drafts": [1], "parents": [0], "samples": False}, "that samples"),
        ({"drafts": [1] * 32, "parents": [0] * 32, "blocks": [0] * 10}, "up to 31"),
    ],
)
def test_a_bad_span_raises_before_any_kv_is_written(tmp_path, native_runner, change, message):
    runner = native_runner(build_tiny_model(tmp_path, num_hidden_layers=1))
    runner.allocate(4, 4)
    with pytest.raises((IndexError, ValueError), match=message):
        runner.logits(Step([make_span([1], [2]), replace(make_span([1], [0, 1], 5), **change)]))
    assert not runner.kv.read_blocks(range(4)).any()


def test_a_cache_of_another_dtype_is_refused(tmp_path, native_runner):
    runner = native_runner(build_tiny_model(tmp_path))
    runner.kv_dtype = torch.bfloat16
    runner.allocate(4, 4)
    with pytest.raises(ValueError, match="KV cache is not"):
        runner.logits(Step([make_span([1], [0])]))
