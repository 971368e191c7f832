"""Finds LoRA adapters in PEFT's folders, checks them without torch, and names each by its content.

The torch engine also checks an adapter against its exact description of the model.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from deployments.config import Settings
from deployments.models.config import read_config
from deployments.models.families import llama
from deployments.models.peft_format import Module, list_modules, parse_config, read_header
from deployments.protocol import Adapter
from deployments.startup.text_files import read_text

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_ON_NO_ENGINE = re.compile(r"\b(embed_tokens\w*|lm_head)\b")
_ONLY_ON_VLLM = re.compile(r"\bexperts\b")


def adapter_folder(settings: Settings, name: str) -> Path:
    return Path(settings.lora_adapters[name]).expanduser()


def check_folder(settings: Settings, name: str, model_dir: Path) -> None:
    """Raise a `ValueError` that names the adapter, if it cannot be served with this model."""
    with open_adapter(settings, name) as (text, weights):
        _check(settings, model_dir, text, weights)


def read_adapter(settings: Settings, name: str, model_dir: Path) -> Adapter:
    """Check it as `check_folder` does, and read all its weights for the digest."""
    with open_adapter(settings, name) as (text, weights):
        _check(settings, model_dir, text, weights)
        return Adapter(name, digest_of(text, weights), weights.tell())


def max_rank(folder: Path) -> int:
    """Return the largest rank of an adapter that `check_folder` has accepted."""
    config = parse_config(read_text(folder / CONFIG))
    return int(max([config["r"], *config["rank_pattern"].values()]))


@contextmanager
def open_adapter(settings: Settings, name: str) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the config's text and the weights' file. Errors in the block get the adapter's name."""
    try:
        if name not in settings.lora_adapters:
            raise ValueError("lora_adapters does not name it")
        folder = adapter_folder(settings, name)
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
        if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
            raise ValueError(f"adapter_model.bin is a pickle, which can run code: save {WEIGHTS}")
        text = read_text(folder / CONFIG)
        with (folder / WEIGHTS).open("rb") as weights:
            yield text, weights
    except OSError as error:
        raise ValueError(f"adapter {name!r}: {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"adapter {name!r}: {error}") from None


def digest_of(config_text: str, weights: IO[bytes]) -> str:
    digest = hashlib.sha256(hashlib.sha256(config_text.encode()).digest())
    weights.seek(0)
    while piece := weights.read(1 << 20):
        digest.update(piece)
    return digest.hexdigest()


def _check(settings: Settings, model_dir: Path, config_text: str, weights: IO[bytes]) -> None:
    config = parse_config(config_text)
    modules = list_modules(config, read_header(weights))
    if settings.engine != "vllm":
        _check_for_torch(config, modules)
    _check_sizes(read_config(model_dir / "config.json", optional=True), modules)


def _check_for_torch(config: dict[str, Any], modules: list[Module]) -> None:
    for name in (module.name for module in modules if _ON_NO_ENGINE.search(module.name)):
        raise ValueError(
            f"neither engine adapts embeddings or the head ({name}): merge it into the model"
        )
    names = [module.name for module in modules if _ONLY_ON_VLLM.search(module.name)]
    if names := names + ["target_parameters"] * bool(config.get("target_parameters")):
        raise ValueError(
            f"the torch engine does not adapt experts or bare parameters ({names[0]}): "
            "try engine=vllm"
        )


def _check_sizes(model: dict[str, Any], modules: list[Module]) -> None:
    if isinstance(model.get("text_config"), dict):
        model = model["text_config"]
    shapes, num_layers = _known_shapes(model), model.get("num_hidden_layers")
    for module in modules:
        if not (match := _IN_LAYER.fullmatch(module.name)):
            continue
        if isinstance(num_layers, int) and int(match[1]) >= num_layers:
            raise ValueError(f"it is for another model: this one has no layer {match[1]}")
        known = shapes.get(match[2], (None, None))
        for side, own, size in zip(("outputs", "inputs"), module.shape, known, strict=True):
            if isinstance(size, int) and own != size:
                raise ValueError(
                    f"it is for another model: its {module.name} has {own} {side}, and not {size}"
                )


def _known_shapes(model: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the modules' outputs and inputs, with None for those that config.json leaves open."""
    hidden, inner, queries, keys = model.get("hidden_size"), None, None, None
    if model.get("model_type") in llama.FAMILY.classes:  # Others have sizes of their own.
        inner, heads = model.get("intermediate_size"), model.get("num_attention_heads")
        size, kv_heads = model.get("head_dim"), model.get("num_key_value_heads")
        if size and heads and kv_heads:
            queries, keys = heads * size, kv_heads * size
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
