"""What a LoRA adapter in PEFT's format says: from its config and the header of its safetensors.

A module's output y = W x becomes y + scale * B A x, with A of [rank, inputs] and B of [outputs,
rank]. Whatever else would change the output is refused, with a `ValueError`.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import IO, Any

from deployments.models.places import text_name

_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_MAX_HEADER_BYTES = 100 << 20
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# PEFT saves these beside their adapters, although it has not trained them.
_FROZEN = ("embed_tokens.base_layer.weight", "lm_head.base_layer.weight")
_REFUSED_KEYS = {
    "use_dora": "DoRA",
    "lora_bias": "a bias on lora_B",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained tokens",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
}
# Each variant of LoRA has a key named use_* or *_config. These leave a plain adapter.
_PLAIN_KEYS = {"use_rslora"} | {
    f"{name}_config"
    for name in ("astra", "corda", "eva", "loftq", "lora_ga", "megatron", "runtime", "velora")
}
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True, slots=True)
class Stored:
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    end: int


@dataclass(frozen=True, slots=True)
class Module:
    name: str  # as in a text-only checkpoint: model.layers.0.self_attn.q_proj
    scale: float
    a: Stored
    b: Stored

    @property
    def shape(self) -> tuple[int, int]:
        """That of the weight that it adapts."""
        return self.b.shape[0], self.a.shape[1]


def parse_config(text: str) -> dict[str, Any]:
    """Return the config, with PEFT's defaults for the ranks and alphas."""
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its config is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError("its config is not a JSON object")
    _refuse_variants(config)
    for key, patterns_key in ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"):
        patterns = config[patterns_key] = config.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise ValueError(f"{patterns_key} must be an object")
        kinds, least = ((int,), 1) if key == "r" else ((int, float), 0)
        for value in config.setdefault(key, 8), *patterns.values():
            if type(value) not in kinds or not least <= value < 1e9:
                kind = "a number" if float in kinds else "an integer"
                raise ValueError(
                    f"{key} and {patterns_key} take {kind} from {least}, not {value!r}"
                )
    return config


def _refuse_variants(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}, and only 'LORA' is served")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ValueError(f"its task_type is {task!r}, and only 'CAUSAL_LM' is served")
    if config.get("bias") not in (None, "none"):
        raise ValueError("trained biases (bias) cannot be served")
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ValueError(
            f"init_lora_weights={start!r} may have changed the base model's weights: have PEFT "
            "convert it to plain LoRA, with path_initial_model_for_weight_conversion"
        )
    for key, value in config.items():
        is_variant = (key.startswith("use_") or key.endswith("_config")) and key not in _PLAIN_KEYS
        if value and (is_variant or key in _REFUSED_KEYS):
            feature = _REFUSED_KEYS.get(key, "this variant of LoRA")
            raise ValueError(f"{feature} ({key}) cannot be served: merge it into the model")


def read_header(file: IO[bytes]) -> dict[str, Stored]:
    """List the tensors of a safetensors file, and check that it holds all of each."""
    size = file.seek(0, 2)
    file.seek(0)
    start = 8 + int.from_bytes(file.read(8), "little")
    try:
        if start > min(size, _MAX_HEADER_BYTES):
            raise ValueError
        tensors = {
            name: Stored(
                str(each["dtype"]), tuple(each["shape"]), *(start + n for n in each["data_offsets"])
            )
            for name, each in json.loads(file.read(start - 8)).items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("its weights are cut short, or are not a safetensors file") from None
    for name, each in tensors.items():
        if each.dtype not in _FLOAT_BYTES:
            raise ValueError(f"{name} is {each.dtype}, and not F32, F16 or BF16")
        is_sane = all(type(n) is int and n > 0 for n in (*each.shape, each.start, each.end))
        length = _FLOAT_BYTES[each.dtype] * math.prod(each.shape) if is_sane else 0
        if not is_sane or each.start < start or each.end - each.start != length:
            raise ValueError(f"the header of its weights is damaged at {name}")
        if each.end > size:
            raise ValueError(f"its weights are cut short, at {size} bytes")
    return tensors


def list_modules(config: dict[str, Any], tensors: dict[str, Stored]) -> list[Module]:
    """Leave out those of an image or audio encoder, which no text passes through."""
    factors: dict[str, dict[str, Stored]] = {}
    for name, stored in tensors.items():
        if (match := _FACTOR.fullmatch(name)) and len(stored.shape) == 2:
            factors.setdefault(match[1], {})[match[2] or match[3]] = stored
        elif not name.endswith(_FROZEN) and text_name(name.removeprefix("base_model.model.")):
            raise ValueError(f"the tensor {name} is not a lora_A or lora_B matrix")
    modules = []
    for path, pair in factors.items():
        if len(pair) < 2:
            raise ValueError(f"{path} has only one of lora_A and lora_B")
        rank = _look_up(config["rank_pattern"], path, config["r"])
        ranks = pair["A"].shape[0], pair["B"].shape[1]
        is_stack = config.get("target_parameters") and ranks[0] % rank == 0  # of experts
        if ranks[0] != ranks[1] or (ranks[0] != rank and not is_stack):
            raise ValueError(f"{path} has the ranks {ranks}, but the config says {rank}")
        alpha = _look_up(config["alpha_pattern"], path, config["lora_alpha"])
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        if own := text_name(path):
            modules.append(Module(own, scale, pair["A"], pair["B"]))
    if not modules:
        raise ValueError("it has no LoRA weights for the language model")
    return modules


def _look_up(patterns: dict[str, Any], path: str, default: Any) -> Any:
    """The first pattern that matches the end of a module's path, from a dot on, is the one."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                return value
        except re.error as error:
            raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None
    return default
