import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from deployments.config import Settings
from deployments.startup.adapters import CONFIG, WEIGHTS, max_rank, read_adapter

MODEL = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
QUERY = "model.layers.1.self_attn.q_proj"


def pair(module=QUERY, outputs=16, inputs=16, rank=4, suffix="{}.weight", dtype=np.float32):
    name = f"base_model.model.{module}.lora_{suffix}".format
    return {name("A"): np.ones((rank, inputs), dtype), name("B"): np.ones((outputs, rank), dtype)}


class Folder:
    def __init__(self, path):
        self.path, self.config, self.weights = path, path / CONFIG, path / WEIGHTS
        self.write()

    def write(self, tensors=None, model=MODEL, **config):
        self.config.write_text(json.dumps({"peft_type": "LORA", "r": 4} | config, indent=2))
        save_file(pair() if tensors is None else tensors, self.weights)
        (self.path / "config.json").write_text(json.dumps(model))
        return self

    def read(self, engine="torch"):
        settings = Settings(engine=engine, lora_adapters={"sql": str(self.path)})
        return read_adapter(settings, "sql", self.path)

    def refuses(self, message, engine="torch"):
        with pytest.raises(ValueError, match=f"^adapter 'sql': .*{message}"):
            self.read(engine)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def test_the_digest_follows_the_weights_and_the_config(folder):
    first = folder.read()
    assert first.num_bytes == folder.weights.stat().st_size and folder.write().read() == first
    retrained = folder.write({name: 2 * each for name, each in pair().items()}).read()
    assert len({first.digest, retrained.digest, folder.write(lora_alpha=9).read().digest}) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_an_editor_saves_it(folder, encoding):
    first = folder.read()
    folder.config.write_bytes(folder.config.read_text().replace("\n", "\r\n").encode(encoding))
    assert folder.read() == first


def test_the_largest_rank_may_be_in_a_pattern(folder):
    assert max_rank(folder.path) == 4
    folder.write(pair(rank=32), rank_pattern={"q_proj": 32}).read()
    assert max_rank(folder.path) == 32


@pytest.mark.parametrize(
    "config",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"bias": "lora_only"},
        {"lora_bias": True},
        {"use_dora": True},
        {"use_qalora": True},
        {"kasa_config": {"beta": 1}},
        {"use_what_comes_next": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [5]},
        {"layer_replication": [[0, 2]]},
        {"init_lora_weights": "pissa_niter_4"},
        {"r": 0},
        {"lora_alpha": "16"},
        {"lora_alpha": float("nan")},
        {"rank_pattern": ["q_proj"]},
        {"alpha_pattern": {"q_proj": None}},
    ],
    ids=str,
)
def test_an_option_that_would_change_the_output_is_refused_by_name(folder, config):
    for engine in "torch", "vllm":
        folder.write(**config).refuses(rf"\b{min(config)}\b", engine)


@pytest.mark.parametrize("rank", [4.0, "4"])
def test_a_rank_of_another_type_is_refused_with_the_type_to_use(folder, rank):
    folder.write(r=rank).refuses("take an integer from 1")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "no LoRA weights"),
        (pair("model.vision_tower.layers.0.q_proj"), "no LoRA weights for the language model"),
        (pair() | {"base_model.model.lm_head.weight": np.ones(2, "f4")}, r"lm_head\.weight is not"),
        (dict([pair().popitem()]), "only one of"),
        (pair(rank=8), "the config says 4"),
        (pair(dtype=np.int8), "is I8"),
        (pair("model.layers.2.self_attn.q_proj"), "no layer 2"),
        (pair(inputs=32), "32 inputs, and not 16"),
        (pair("model.layers.0.self_attn.k_proj"), "16 outputs, and not 8"),
        (pair("model.layers.0.mlp.down_proj"), "16 inputs, and not 24"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(folder, tensors, message):
    for engine in "torch", "vllm":
        folder.write(tensors).refuses(message, engine)


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        (pair("lm_head", 99), "lm_head"),
        (pair("model.embed_tokens", 16, 99, suffix="embedding_{}"), "embed_tokens"),
        (pair("model.layers.0.mlp.experts.3.up_proj") | pair("lm_head", 99), "lm_head"),
    ],
)
def test_vllm_is_not_advised_for_what_it_refuses_too(folder, tensors, name):
    folder.write(tensors).refuses(f"neither engine.*{name}.*merge it into the model$")


@pytest.mark.parametrize(
    ("tensors", "config", "name"),
    [
        (pair("model.layers.0.mlp.experts.3.up_proj"), {}, "experts"),
        (pair("model.layers.0.mlp.gate", rank=12), {"target_parameters": ["gate"]}, "target_param"),
    ],
)
def test_some_modules_are_only_for_vllm(folder, tensors, config, name):
    folder.write(tensors, **config).refuses(f"{name}.*try engine=vllm")
    assert folder.read("vllm")


def test_a_model_that_only_vllm_runs_is_not_held_to_llamas_sizes(folder):
    tensors = pair(outputs=48) | pair("transformer.h.7.attn.c_attn", 3, 5)
    assert folder.write(tensors, MODEL | {"model_type": "deepseek_v2"}).read("vllm")


def test_damaged_and_missing_files_are_refused(folder):
    whole = folder.weights.read_bytes()
    for size in 0, 5, 30, len(whole) - 1:
        folder.weights.write_bytes(whole[:size])
        folder.refuses("cut short")
    folder.weights.write_bytes(whole.replace(b"[4,16]", b"[4,17]"))
    folder.refuses("header of its weights is damaged")
    folder.write(alpha_pattern={"(": 1}).refuses(r"pattern '\(' is not valid")
    for text, message in ("{", "not JSON"), ("[]", "not a JSON object"):
        folder.config.write_text(text)
        folder.refuses(message)
    folder.weights.unlink()
    folder.refuses(f"{WEIGHTS}: No such file")
    (folder.path / "adapter_model.bin").touch()
    folder.refuses("is a pickle")
    folder.path /= "missing"
    folder.refuses("missing is not a folder")


def test_an_ingress_can_check_an_adapter_without_torch(folder):
    code = (
        "import pathlib, sys; from deployments.startup.adapters import Settings, read_adapter; "
        "read_adapter(Settings(lora_adapters={'a': sys.argv[1]}), 'a', pathlib.Path(sys.argv[1])); "
        "assert not {'torch', 'transformers', 'peft'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, folder.path], check=True)
