import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.engines.torch_engine.runner import ModelRunner, resolve_device
from deployments.models.config import UnsupportedModelError
from deployments.models.registry import read_architecture
from tests.tiny_models import build_tiny_model

SMOLLM3 = {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"]}
SLIDING = SMOLLM3 | {"layer_types": ["sliding_attention"] * 3}


@pytest.fixture
def folder(tmp_path):
    return build_tiny_model(tmp_path)


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]  # Most published configs still use the older keys.
    path.write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"model_type": "mixtral"}, "mixtral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_local_experts": 8}, "mixture of experts"),
        ({"auto_map": {"AutoConfig": "custom.Config"}}, "auto_map"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 16}, "sliding_window"),
        (SLIDING | {"sliding_window": 16}, "use_sliding_window"),
        (SLIDING | {"use_sliding_window": True}, "a sliding_window"),
        (SLIDING | {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(folder, changes, name):
    edit_config(folder, **changes)
    with pytest.raises(UnsupportedModelError, match=name):
        read_architecture(folder)


def test_yarn_in_the_older_spelling_lengthens_the_context(folder):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_config(folder, rope_scaling=scaling, rope_theta=1e6)
    architecture = read_architecture(folder)
    assert architecture.max_context == 2048
    assert architecture.layers[0].attention.rope.frequencies[-1] == pytest.approx(
        1e6 ** (-14 / 16) / 4
    )


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_or_broken_file_is_named(folder, name):
    (folder / name).write_text("broken")
    with pytest.raises(UnsupportedModelError, match=name):
        ModelRunner(folder)
    (folder / name).unlink()
    with pytest.raises(UnsupportedModelError, match=name):
        ModelRunner(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = min(build_tiny_model(tmp_path, max_shard_size="60KB").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(UnsupportedModelError, match=shard.name):
        ModelRunner(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("model.layers.0.mlp.up_proj.bias", torch.zeros(80), "unexpected"),
        ("lm_head.weight", None, "missing"),
        ("model.norm.weight", torch.zeros(1), "shape"),
        ("model.norm.weight", torch.zeros(64, dtype=torch.int8), "int8"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(folder, name, tensor, problem):
    path = folder / "model.safetensors"
    tensors = load_file(path) | {name: tensor}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, path)
    with pytest.raises(UnsupportedModelError, match=problem) as refusal:
        ModelRunner(folder)
    assert name in str(refusal.value)


def test_a_bad_device_or_dtype_is_named(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device("auto") == torch.device("cpu")
    with pytest.raises(ValueError, match="no CUDA device"):
        resolve_device("cuda")
    with pytest.raises(ValueError, match="tpu"):
        resolve_device("tpu")
    with pytest.raises(ValueError, match="int4"):
        ModelRunner(folder, dtype="int4")
