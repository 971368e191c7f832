"""Whole quantised models on the compiled kernels, against plain torch on the same weights."""

import contextlib
import random

import pytest
import torch

from deployments.config import StartupError
from deployments.engines.scheduling.step import Step
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.models.config import UnsupportedModelError
from tests.deployments.engines.torch_engine.native.conftest import (
    HOSTED,
    LOADED,
    SANITISED,
    built_for,
)
from tests.deployments.engines.torch_engine.native.test_forward import decode
from tests.deployments.engines.torch_engine.spans import make_span, ragged_logits, random_prompts
from tests.tiny_gguf import FOR_BLOCKS, FOR_K_QUANTS, open_gguf, write_gguf
from tests.tiny_models import build_tiny_model

MIXED = {
    "token_embd": "Q4_K",
    "output": "Q6_K",
    "attn_q": "Q5_K",
    "attn_k": "Q5_0",
    "attn_v": "Q6_K",
    "attn_output": "BF16",
    "ffn_gate": "Q4_0",
    "ffn_up": "Q4_K",
    "ffn_down": "Q8_0",
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = build_tiny_model(
        tmp_path_factory.mktemp("mixed"), "qwen3", head_dim=64, **FOR_K_QUANTS
    )
    return open_gguf(write_gguf(folder / "m.gguf", folder, lambda n: MIXED[n.split(".")[-2]]))


def assert_close_to_torch(native, reference, *lengths):
    """Rounding the rows to bytes moves the logits by a few hundredths of their spread."""
    prompts = random_prompts(*lengths)
    actual, expected = (
        torch.stack([row for _, _, row in ragged_logits(runner, prompts, chunks=(1, 1, 3, 30))])
        for runner in (native, reference)
    )
    assert (actual - expected).std() < 0.06 * expected.std()


@built_for([*LOADED, *HOSTED])
def test_a_file_of_mixed_formats_gives_the_logits_of_torch(mixed, native_runner, caplog):
    native = native_runner(mixed, "auto")
    assert not caplog.records
    assert_close_to_torch(native, ModelRunner(mixed, "cpu", "float32"), 35, 4)


@pytest.mark.parametrize("quantization", ["q8_0", "q4_0"])
def test_quantised_safetensors_give_the_logits_of_torch(tmp_path, native_runner, quantization):
    build_tiny_model(tmp_path, "qwen2", vocab_size=131, tie_word_embeddings=True)
    reference = ModelRunner(tmp_path, "cpu", "float32", quantization)
    assert_close_to_torch(native_runner(tmp_path, "auto", quantization), reference, 200, 1, 45)


def test_threads_change_no_bit(mixed, native_runner):
    runner = native_runner(mixed)
    expected = decode(runner, 1)
    for threads in (2, 3, 7):
        assert torch.equal(decode(runner, threads), expected)


@built_for(SANITISED[:1])
def test_a_damaged_file_is_refused_or_runs_within_its_memory(tmp_path, native_runner):
    build_tiny_model(tmp_path, num_hidden_layers=1, **FOR_BLOCKS)
    whole, rng, ran = (
        write_gguf(tmp_path / "m.gguf", tmp_path, "Q4_0").read_bytes(),
        random.Random(0),
        0,
    )
    for attempt in range(60):
        damaged = bytearray(whole)
        for at in [rng.randrange(4000), *rng.sample(range(8000, len(whole)), 500)]:
            damaged[at] = rng.randrange(256)
        (path := tmp_path / f"{attempt}.gguf").write_bytes(damaged)
        with contextlib.suppress(StartupError, UnsupportedModelError):
            runner = native_runner(open_gguf(path))
            runner.allocate(4, 4)
            runner.logits(Step([make_span(range(9), [0, 1, 2]), make_span([3], [3])]))
            ran += 1
    assert 0 < ran < 60
