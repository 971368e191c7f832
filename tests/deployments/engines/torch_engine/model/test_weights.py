"""Weights from GGUF files, and safetensors that are quantised while they load."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.models.architecture import Matrix
from deployments.models.registry import read_architecture
from tests.deployments.engines.torch_engine.model.test_llama import (
    MODELS,
    assert_matches_transformers,
    rope,
)
from tests.resources import ROOT
from tests.tiny_gguf import FOR_BLOCKS, FOR_K_QUANTS, open_gguf, random_blocks, write_gguf
from tests.tiny_models import build_tiny_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
NAMES = "llama|tied head|biases|linear rope|llama3 rope|yarn rope|mistral|qwen2|qwen3"
FAMILIES = {name: MODELS[name] for name in NAMES.split("|")} | {
    "smollm3": MODELS["smollm3"],
    "smollm3 listed layers": ("smollm3", {"no_rope_layers": [0, 1, 0], "pad_token_id": None}),
    "yarn's own ramp": ("llama", rope("yarn", original_max_position_embeddings=128, beta_fast=4.0)),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("wide"), **FOR_K_QUANTS)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gguf_file_gives_the_logits_of_transformers(tmp_path, name):
    model_type, config = FAMILIES[name]
    build_tiny_model(tmp_path, model_type, **config)
    options = {"split_max_tensors": 7} if name == "llama" else {}
    if name == "smollm3":  # as older converters wrote it
        options = {"metadata": {"smollm3.attention.rope_pattern": None}}
    folder = open_gguf(write_gguf(tmp_path / "model.gguf", tmp_path, **options))
    assert_matches_transformers(tmp_path, ModelRunner(folder, "cpu", "float32"))


def open_weights(folder, quantization=None):
    arch = read_architecture(folder)
    return arch, Weights(arch, folder, quantization)


def stored_and_original(folder, original, quantization=None):
    """Yield each matrix's name, what `folder` gives for it, and its rows in the original."""
    arch, weights = open_weights(folder, quantization)
    tensors = load_file(original / "model.safetensors")
    for spec in arch.parts(Matrix):
        place = spec.places.find(tensors, is_gguf=False)
        rows = place.rows.indices() if place.rows else slice(None)
        yield place.name, next(weights.stored(spec)), tensors[place.name][rows]


@pytest.mark.parametrize(("format", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_sixteen_bit_tensors_keep_their_type(wide, tmp_path, format, dtype):
    folder = open_gguf(write_gguf(tmp_path / "model.gguf", wide, format))
    assert not open_weights(folder)[1].is_quantised
    for _, stored, original in stored_and_original(folder, wide):
        torch.testing.assert_close(stored, original.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q5_0", "Q4_1"])
def test_blocks_come_as_they_are_stored(wide, tmp_path, format):
    folder = open_gguf(write_gguf(tmp_path / "model.gguf", wide, format))
    assert open_weights(folder)[1].is_quantised
    for _, stored, original in stored_and_original(folder, wide):
        expected = gguf.quantize(original.numpy(), gguf.GGMLQuantizationType[format])
        assert stored.format == format and np.array_equal(stored.blocks, expected)


@pytest.mark.parametrize("format", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_are_dequantised_as_gguf_does_with_one_notice(wide, tmp_path, format, caplog):
    blocks = random_blocks(format, (128, 256))
    path = write_gguf(
        tmp_path / "m.gguf", wide, format, tensors={"output.weight": (blocks, format)}
    )
    arch, weights = open_weights(open_gguf(path))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])
    assert 0.03 < expected.std() < 0.5
    assert np.array_equal(next(weights.dense(arch.head)).numpy(), expected)
    next(weights.dense(arch.embedding))
    assert caplog.text.count("are dequantised") == 1


@pytest.mark.parametrize("is_tied", [False, True])
def test_quantising_to_four_bits_leaves_the_head_eight(tmp_path, is_tied):
    # The rows of down_proj are 80 long, which is no whole number of blocks.
    build_tiny_model(tmp_path, vocab_size=1500, tie_word_embeddings=is_tied)
    for name, stored, original in stored_and_original(tmp_path, tmp_path, "q4_0"):
        if "down_proj" in name:
            assert torch.equal(stored, original)
            continue
        assert stored.format == ("Q8_0" if name == (EMBEDDING if is_tied else HEAD) else "Q4_0")
        expected = gguf.quantize(original.numpy(), gguf.GGMLQuantizationType[stored.format])
        assert np.array_equal(stored.blocks, expected)


def test_safetensors_need_no_gguf_package(tmp_path):
    code = (
        "import sys; sys.modules['gguf'] = None\n"
        "from deployments.config import Settings\n"
        "from deployments.engines.torch_engine.runner import ModelRunner\n"
        "from deployments.startup.model_files import fetch_model\n"
        "folder = fetch_model(Settings(model=sys.argv[1]), weights=True)\n"
        "ModelRunner(folder, 'cpu')"
    )
    build_tiny_model(tmp_path, **FOR_BLOCKS)
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=ROOT)
