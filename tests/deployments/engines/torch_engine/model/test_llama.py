import pytest
import torch

from deployments.engines.scheduling.step import Step
from deployments.engines.torch_engine.attention import plain, trial
from deployments.engines.torch_engine.model.linear import choose_kernel
from deployments.engines.torch_engine.model.model import Model
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.models.registry import read_architecture
from tests.deployments.engines.torch_engine.spans import make_span, ragged_logits, random_prompts
from tests.resources import DEVICES
from tests.tiny_models import build_tiny_model, load_reference


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **parameters}}


QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
SMOLLM3 = {"pad_token_id": None}  # The default lies outside the tiny vocabulary.
SMOLLM3_WINDOW = {"use_sliding_window": True, "sliding_window": 9, "no_rope_layer_interval": 2}
MODELS = {
    "llama": ("llama", {}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "sharded": ("llama", {"max_shard_size": "60KB"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "no grouped heads": ("llama", {"num_key_value_heads": 4}),
    "one layer, one kv head": ("llama", {"num_hidden_layers": 1, "num_key_value_heads": 1}),
    "linear rope": ("llama", rope("linear")),
    "llama3 rope": (
        "llama",
        rope(
            "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
        ),
    ),
    "yarn rope": ("qwen2", rope("yarn", original_max_position_embeddings=128)),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral window": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {}),
    "qwen2 window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3 window and biases": ("qwen3", {"head_dim": 8, "attention_bias": True, **QWEN_WINDOW}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, **SMOLLM3}),
    "smollm3 listed layers and yarn": (
        "smollm3",
        {"no_rope_layers": [0, 1, 1, 0], **SMOLLM3}
        | rope("yarn", original_max_position_embeddings=128),
    ),
    "smollm3 window and biases": (
        "smollm3",
        {"attention_bias": True, "mlp_bias": True, **SMOLLM3, **SMOLLM3_WINDOW},
    ),
}


def assert_matches_transformers(
    folder,
    runner,
    tolerance=2e-4,
    share=1,
    reference=None,
    lengths=(330, 1, 45, 200, 9, 170),
    **feeding,
):
    """At least that `share` of the positions must have all their logits within the tolerance."""
    prompts, reference = random_prompts(*lengths), reference or load_reference(folder)
    with torch.no_grad():
        expected = [reference(torch.tensor([prompt])).logits[0] for prompt in prompts]
    rows = ragged_logits(runner, prompts, **feeding)
    errors = torch.stack([(logits - expected[i][at]).abs().max() for i, at, logits in rows])
    assert len(errors) > 2 * len(lengths)
    assert errors.quantile(share) <= tolerance, errors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_ragged_chunked_batches_give_the_logits_of_transformers(tmp_path, name, device):
    model_type, config = MODELS[name]
    build_tiny_model(tmp_path, model_type, **config)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (name == "sharded")
    assert_matches_transformers(tmp_path, ModelRunner(tmp_path, device, "float32"))


def test_a_dequantised_embedding_takes_no_more_bits_than_the_other_weights(tmp_path):
    arch = read_architecture(build_tiny_model(tmp_path))
    kernel = choose_kernel(torch.device("cpu"), "bfloat16")
    model = Model(arch, Weights(arch, tmp_path, "q8_0"), kernel)
    assert model._embedding.dtype == torch.bfloat16


def test_the_gathering_attention_that_a_gpu_falls_back_on_is_exact_too(tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "_has_sparse_kernels", lambda kv: False)
    build_tiny_model(tmp_path, "qwen2", **QWEN_WINDOW)
    assert_matches_transformers(tmp_path, ModelRunner(tmp_path, "cpu", "float32"))


@pytest.mark.parametrize("block_size", [1, 2, 16, 512])
def test_the_block_size_changes_nothing(tmp_path, block_size):
    runner = ModelRunner(build_tiny_model(tmp_path), "cpu", "float32")
    assert_matches_transformers(tmp_path, runner, block_size=block_size)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.05), ("bfloat16", 0.3)])
def test_half_precision_stays_close(tmp_path, device, dtype, tolerance):
    runner = ModelRunner(build_tiny_model(tmp_path, "qwen3", head_dim=16), device, dtype)
    assert runner.dtype == dtype
    assert_matches_transformers(tmp_path, runner, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("falls_back", [False, True])
@pytest.mark.parametrize("window", [None, 1001])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.3)])
def test_a_long_prompt_can_be_cut_anywhere(
    tmp_path, monkeypatch, dtype, tolerance, window, falls_back
):
    """The fallback computes it in tiles, whose masks then start at any address."""
    if falls_back:
        monkeypatch.setattr(trial, "matches_torch", lambda *_: False)
    config = {"max_position_embeddings": 8192, "head_dim": 64, "sliding_window": window}
    runner = ModelRunner(build_tiny_model(tmp_path, "mistral", **config), "cuda", dtype)
    runner.allocate(313, 16)
    [prompt] = random_prompts(5000)
    with torch.no_grad():
        expected = load_reference(tmp_path).cuda()(torch.tensor([prompt]).cuda()).logits[0]
    for start, end in [(0, 4093), (4093, 5000)]:
        [logits] = runner.logits(Step([make_span(prompt[start:end], range(313), start)]))
        torch.testing.assert_close(logits, expected[end - 1], atol=tolerance, rtol=0)
