"""The Triton kernel's results: in Triton's interpreter, and on a GPU if there is one."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch

from deployments.engines.torch_engine.attention.plain import PlainAttention
from deployments.engines.torch_engine.attention.trial import matches_torch
from deployments.engines.torch_engine.model import model as torch_model
from deployments.engines.torch_engine.runner import ModelRunner
from tests.deployments.engines.torch_engine.attention.steps import (
    heads,
    make_batch,
    make_kv,
    make_queries,
)
from tests.deployments.engines.torch_engine.spans import ragged_logits, random_prompts
from tests.tiny_families import build_family
from tests.tiny_models import build_tiny_model, load_reference

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")

TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 5e-2}
BUSH = [node // 3 for node in range(31)]  # as many drafts as a tree can have
CHAIN = list(range(12))
MIXED = [(0, 1), (0, 23), (75, 20), (300, 1), (63, 1, *BUSH), (250, 1, *CHAIN)]


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    from triton.language import bfloat16, float32
    from triton.runtime.interpreter import InterpreterBuilder

    def create_dot(self, a, b, *rest, create_dot=InterpreterBuilder.create_dot):
        """numpy has no bfloat16, and the interpreter would multiply its bits as integers."""
        a, b = (self.cast_impl(x, float32) if x.dtype == bfloat16 else x for x in (a, b))
        return create_dot(self, a, b, *rest)

    InterpreterBuilder.create_dot = create_dot


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_device(request):
    """Triton chooses its interpreter when it is imported, so that needs a process of its own."""
    if request.param == "cuda":
        yield lambda function, *args: function("cuda", *args)
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as process:
        yield lambda function, *args: process.submit(function, "cpu", *args).result()


def paged(arch, dtype, *_):
    from deployments.engines.torch_engine.attention.paged import PagedAttention

    return PagedAttention(arch, dtype, num_multiprocessors=100)


def attend_both_ways(device, arch, dtype, block_size, window, shapes, first_block=0):
    """Return the kernel's output and plain torch's, for all tokens and then for the kept ones."""
    torch.manual_seed(0)
    num_blocks = 1024 // block_size + len(shapes)
    free = range(first_block, first_block + num_blocks)
    kv = make_kv(arch, dtype, device, free.stop, block_size)
    exact_kv = make_kv(arch, torch.float32, "cpu", num_blocks, block_size)
    batch, exact_batch = make_batch(kv, shapes, free), make_batch(exact_kv, shapes)
    blocks = exact_kv.read_blocks(range(num_blocks)).fill_(torch.nan)
    for placed in exact_batch.spans:
        rows = exact_kv.rows(placed.span.blocks, 0, placed.end)
        blocks.flatten(0, 2)[rows] = torch.randn(len(rows), *blocks.shape[3:]).to(dtype).float()
    exact_kv.write_blocks(range(num_blocks), blocks)
    kv.write_blocks(free, blocks.to(dtype))

    outputs, expected = [], []
    for spans in (lambda batch: batch.spans, lambda batch: batch.outputs()):
        queries = make_queries(arch, sum(each.count for each in spans(batch)), dtype, device)
        outputs.append(paged(arch, dtype).plan(batch, spans(batch), kv, window).run(0, queries))
        plain = PlainAttention(arch).plan(exact_batch, spans(exact_batch), exact_kv, window)
        expected.append(plain.run(0, queries.float().cpu()))
    return torch.cat(outputs).float().cpu().numpy(), torch.cat(expected).numpy()


@pytest.mark.parametrize(
    ("arch", "dtype", "block_size", "window"),
    [
        (heads(6, 2, 24), torch.float32, 16, None),
        (heads(2, 2, 8), torch.float32, 1, 5),
        (heads(5, 1, 80), torch.float16, 128, 270),
        (heads(4, 1, 32), torch.bfloat16, 4, 70),
        (heads(1, 1, 256), torch.float32, 2, 1),
    ],
    ids=["groups of 3", "blocks of 1", "float16", "bfloat16", "long heads"],
)
def test_prompts_decodes_and_trees_get_what_torch_gives(on_device, arch, dtype, block_size, window):
    output, expected = on_device(attend_both_ways, arch, dtype, block_size, window, MIXED)
    np.testing.assert_allclose(output, expected, atol=TOLERANCES[dtype], equal_nan=False)


def test_a_group_may_be_larger_than_a_tile(on_device):
    case = heads(19, 1, 16), torch.float32, 16, 4, [(9, 3), (20, 1, 0, 0, 1)]
    np.testing.assert_allclose(*on_device(attend_both_ways, *case), atol=2e-5, equal_nan=False)


def test_rows_beyond_two_billion_elements_are_found(on_device):
    first_block = 2**31 // (16 * 2 * 16)  # On a CPU, the blocks before it take no memory.
    case = heads(2, 1, 16), torch.float16, 16, None, [(40, 2)], first_block
    np.testing.assert_allclose(*on_device(attend_both_ways, *case), atol=5e-3, equal_nan=False)


def model_logits(device, folder, prompts):
    with patch.object(torch_model, "choose_attention", paged):
        runner = ModelRunner(folder, device, "float32")
    rows = ragged_logits(runner, prompts, chunks=(1, 1, 30, 100))
    return [(index, position, logits.numpy()) for index, position, logits in rows]


def test_a_whole_model_gives_the_logits_of_transformers(on_device, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    build_tiny_model(tmp_path, "qwen3", head_dim=24, num_hidden_layers=2, **window)
    prompts, reference = random_prompts(270, 1, 33, 3), load_reference(tmp_path)
    with torch.no_grad():
        expected = [reference(torch.tensor([prompt])).logits[0].numpy() for prompt in prompts]
    rows = on_device(model_logits, tmp_path, prompts)
    assert len(rows) > 4
    for index, position, logits in rows:
        np.testing.assert_allclose(logits, expected[index][position], atol=2e-4)


def test_a_model_with_sinks_gives_them_too(on_device, tmp_path):
    build_family(tmp_path, "gpt-oss", num_hidden_layers=2)
    [prompt], reference = random_prompts(290), load_reference(tmp_path)  # long enough to be split
    with torch.no_grad():
        expected = reference(torch.tensor([prompt])).logits[0].numpy()
    rows = on_device(model_logits, tmp_path, [prompt])
    assert rows[-1][1] > 256
    for _, position, logits in rows:
        np.testing.assert_allclose(logits, expected[position], atol=2e-4)


def run_trial(device, dtype):
    arch = heads(2, 1, 64)
    return matches_torch(paged(arch, dtype), arch, dtype, torch.device(device))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_kernel_passes_its_trial(on_device, dtype):
    assert on_device(run_trial, dtype)


@pytest.mark.parametrize("lengths", [[30_000], [8000] * 3, [100_000] + [50] * 60])
def test_a_few_long_contexts_are_shared_among_all_multiprocessors(lengths):
    arch = heads(32, 8, 128)
    kv = make_kv(arch, torch.bfloat16, "meta", 8000)
    batch = make_batch(kv, [(length, 1) for length in lengths])
    with patch("deployments.engines.torch_engine.attention.paged.PagedPlan") as plan:
        paged(arch, kv.dtype).plan(batch, batch.spans, kv, None)
    *_, jobs, _ = plan.call_args.args
    keys = [job.end_key - job.first_key for job in jobs]
    assert sum(keys) == sum(lengths) + len(lengths)  # Each is read once for its whole group.
    assert max(keys) <= arch.num_kv_heads * sum(keys) / 100 / 2
