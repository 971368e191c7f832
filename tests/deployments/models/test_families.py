"""Each family's forward pass in float32, from each kind of checkpoint, against transformers."""

import json
import subprocess
import sys

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from deployments.engines.torch_engine.attention import plain
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.engines.torch_engine.sampling.grammar import Grammars
from deployments.models.config import UnsupportedModelError, read_text_config
from deployments.models.registry import BY_GGUF_NAME, FAMILIES, read_architecture
from deployments.protocol import Request, Sampling
from tests.deployments.engines.torch_engine.model.test_llama import assert_matches_transformers
from tests.resources import DEVICES, ROOT, unavailable
from tests.tiny_families import CONFIGS, WRAPPERS, build_family
from tests.tiny_gguf import open_gguf

CONVERTER = ROOT / ".templates" / "converter"
VARIANTS = {
    "dense layers among experts": ("qwen3-moe", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "every layer windowed": ("ministral3", {"sliding_window": 20}),
    "another scale, tied": ("gemma3", {"query_pre_attn_scalar": 8, "tie_word_embeddings": True}),
    "stacked experts": ("qwen3.5-moe", {"save": {"save_original_format": False}}),
    "gemma4 unified": (
        "gemma4-small",
        {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0},
    ),
}


def exact(folder, device="cpu"):
    return ModelRunner(folder, device, "float32")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [*CONFIGS, *VARIANTS])
def test_ragged_chunked_batches_give_the_logits_of_transformers(tmp_path, name, device):
    family, changes = VARIANTS.get(name, (name, {}))
    assert_matches_transformers(tmp_path, exact(build_family(tmp_path, family, **changes), device))


def test_sinks_count_in_the_gathering_attention_too(tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "_has_sparse_kernels", lambda kv: False)
    assert_matches_transformers(tmp_path, exact(build_family(tmp_path, "gpt-oss")))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CONFIGS)
def test_bfloat16_stays_close(tmp_path, monkeypatch, name, device):
    monkeypatch.setattr("deployments.engines.torch_engine.runner.choose_library", lambda *_: None)
    runner = ModelRunner(build_family(tmp_path, name), device, "bfloat16")
    assert_matches_transformers(tmp_path, runner, tolerance=0.5, share=0.8)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_text_model_is_taken_out_of_a_multimodal_checkpoint(tmp_path, name):
    build_family(tmp_path, name, multimodal=True)
    assert any("vis" in key for key in load_file(tmp_path / "model.safetensors"))
    reference = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert_matches_transformers(tmp_path, exact(tmp_path), reference=reference.eval())


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    if not CONVERTER.is_dir():
        unavailable("llama.cpp's converter has not been fetched: run make install")
    folders = {name: build_family(tmp_path_factory.mktemp(name), name) for name in CONFIGS}
    folders["mxfp4"] = with_mxfp4(tmp_path_factory.mktemp("mxfp4"))
    path = folders["qwen3.5"] / "model.safetensors"  # Real ones have a layer for drafts.
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    save_file(tensors | {"mtp.layers.0.input_layernorm.weight": torch.ones(64)}, path)
    command = [sys.executable, "-m", "tests.convert_to_gguf", CONVERTER, "f32", *folders.values()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folders


@pytest.mark.parametrize("name", [*CONFIGS, "mxfp4"])
def test_a_file_from_llama_cpps_converter_gives_the_logits_of_transformers(converted, name):
    folder = converted[name]
    original = folder.parent if name == "mxfp4" else folder
    assert_matches_transformers(original, exact(open_gguf(folder / "model.gguf")))


def test_an_older_file_of_gpt_oss_gets_the_models_own_yarn(converted, tmp_path):
    key, folder = b"rope.scaling.yarn_truncate", converted["gpt-oss"]
    data = (folder / "model.gguf").read_bytes()
    assert key in data
    (tmp_path / "older.gguf").write_bytes(data.replace(key, key.upper()))
    assert_matches_transformers(folder, exact(open_gguf(tmp_path / "older.gguf")))


def rewrite(folder, target, quant_method, change):
    """Save a copy in which `change` has replaced tensors, and change the original to match."""
    original, packed = load_file(folder / "model.safetensors"), {}
    for name, tensor in original.items():
        original[name], stored = change(name, tensor) or (tensor, {name: tensor})
        packed |= stored
    save_file({k: v.contiguous() for k, v in original.items()}, folder / "model.safetensors")
    target.mkdir()
    save_file(packed, target / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": quant_method}
    (target / "config.json").write_text(json.dumps(config))
    return target


def with_mxfp4(folder):
    """Return a gpt-oss with random MXFP4 experts. `folder` gets the same, unpacked."""
    generator = torch.Generator().manual_seed(0)

    def change(name, tensor):
        if not name.endswith("_proj"):
            return None
        shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(119, 123, shape, dtype=torch.uint8, generator=generator)
        unpacked = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return unpacked, {f"{name}_blocks": blocks, f"{name}_scales": scales}

    return rewrite(build_family(folder, "gpt-oss"), folder / "packed", "mxfp4", change)


def test_mxfp4_experts_give_the_logits_of_transformers(tmp_path):
    assert_matches_transformers(tmp_path, exact(with_mxfp4(tmp_path)))


@pytest.mark.parametrize("by_block", [False, True])
def test_fp8_weights_are_multiplied_by_their_scales(tmp_path, by_block):
    def change(name, tensor):
        if "mlp" not in name:
            return None
        blocks = [-(-size // 128) for size in tensor.shape]
        scales = 2.0 ** -torch.arange(6.0, 8).view(blocks) if by_block else torch.tensor(2.0**-7)
        each = (
            torch.kron(scales, torch.ones(128, 128))[: len(tensor), : tensor.shape[1]]
            if by_block
            else scales
        )
        weight = (tensor / each).to(torch.float8_e4m3fn)
        extra = {
            f"{name}_scale_inv" if by_block else f"{name}_scale": scales,
            name.replace("weight", "activation_scale"): torch.ones(()),
        }
        return weight.float() * each, {name: weight} | extra

    folder = build_family(tmp_path, "ministral3", intermediate_size=160)
    assert_matches_transformers(folder, exact(rewrite(folder, folder / "packed", "fp8", change)))


def test_a_config_that_leaves_out_its_defaults_still_gives_its_sizes(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    text = read_text_config(tmp_path)
    assert (text["vocab_size"], text["max_position_embeddings"]) == (262_208, 131_072)


def test_a_grammar_works_with_a_tokenizer_that_has_more_tokens_than_the_model(model_dir):
    request = Request("", [], [], 1, Sampling(grammar='start: "a"'))
    assert Grammars(model_dir, 49_151)(request).apply(torch.zeros(49_151)).isfinite().sum() == 1


def test_quantising_spares_the_router(tmp_path):
    arch = read_architecture(build_family(tmp_path, "qwen3-moe"))
    weights, experts = Weights(arch, tmp_path, "q4_0"), arch.layers[0].experts
    assert [each.format for each in weights.stored(experts.gate)] == ["Q4_0"] * 5
    assert isinstance(next(weights.stored(experts.router)), torch.Tensor)


def test_a_missing_expert_is_named(tmp_path):
    path = build_family(tmp_path, "qwen3-moe") / "model.safetensors"
    tensors, name = load_file(path), "model.layers.1.mlp.experts.3.up_proj.weight"
    save_file({key: value.clone() for key, value in tensors.items() if key != name}, path)
    with pytest.raises(UnsupportedModelError, match=f"{name} is missing"):
        exact(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5", {"layer_types": ["linear_attention"] * 4}, "without attention layers"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3-moe", {"num_experts_per_tok": 6}, "6 experts among 5"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss", {"model_type": "deepseek_v3"}, "'deepseek_v3'"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
    ],
)
def test_a_refusal_names_its_cause_and_what_would_run_the_model(tmp_path, name, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    with pytest.raises(UnsupportedModelError, match=message) as refusal:
        read_architecture(tmp_path)
    assert "engine=vllm" in str(refusal.value)


def test_the_docs_table_lists_the_registry():
    def names(items):
        return ", ".join(f"`{item}`" for item in items)

    rows = (ROOT / "docs/families.md").read_text().split("\n\n|")[1].splitlines()
    listed = [[cell.strip() for cell in row.split("|")] for row in rows[2:] if row.startswith("|")]
    expected = [(f.name, names(f.classes), names(f.gguf_types)) for f in FAMILIES]
    assert [(row[1], row[3], row[4]) for row in listed] == expected
    assert set(BY_GGUF_NAME) <= set(gguf.MODEL_ARCH_NAMES.values())
