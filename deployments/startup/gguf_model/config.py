"""From a GGUF file's settings to transformers' config.json and generation_config.json."""

import math
from collections.abc import Collection
from typing import Any

from deployments.models.config import UnsupportedModelError
from deployments.models.family import Value
from deployments.models.registry import BY_GGUF_NAME
from deployments.startup.gguf_model.header import REQUIRED, Header, damaged

_MAX_SIZE = 2**24  # far above any model's, so that a damaged size takes no memory
_FRACTIONS = {
    "temp": "temperature",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}


def model_config(header: Header, tensor_names: Collection[str], vocab_size: int) -> dict[str, Any]:
    """The names are those of all the shards. Only they tell of biases and of a tied head."""
    file = _Settings(header, tensor_names, vocab_size)
    family = BY_GGUF_NAME[file.architecture]
    model_type = family.gguf_types[file.architecture]
    hidden_size, num_heads = file.size("embedding_length"), file.size("attention.head_count")
    head_size = file.size("attention.key_length", hidden_size // num_heads)
    config = {
        "model_type": model_type,
        "architectures": [family.classes[model_type]],
        "num_hidden_layers": file.num_layers,
        "hidden_size": hidden_size,
        "num_attention_heads": num_heads,
        "num_key_value_heads": file.sizes("attention.head_count_kv", num_heads)[0],
        "head_dim": head_size,
        "max_position_embeddings": file.size("context_length"),
        "rms_norm_eps": file.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": file.rope(),
        "tie_word_embeddings": not file.has_tensor("output.weight"),
        "vocab_size": vocab_size,
    } | family.read_gguf(file)
    file.refuse_unread(head_size)
    return config


def sampling_defaults(header: Header) -> dict[str, float]:
    defaults = {
        name: header.get(f"general.sampling.{key}", float)
        for key, name in _FRACTIONS.items()
        if f"general.sampling.{key}" in header
    }
    if "general.sampling.top_k" in header:
        defaults["top_k"] = header.get("general.sampling.top_k", int)
    return defaults


def read_architecture_name(header: Header) -> str:
    name = header.get("general.architecture", str)
    if (kind := header.get("general.type", str, "model")) in ("adapter", "mmproj", "imatrix"):
        raise UnsupportedModelError(f"{header.path} is an {kind} file, and not a model")
    if name not in BY_GGUF_NAME:
        raise UnsupportedModelError(
            f"{header.path} has the architecture {name[:100]!r}, and GGUF files are served only "
            f"for {', '.join(BY_GGUF_NAME)}: try the model's safetensors with engine=vllm"
        )
    return name


class _Settings:
    """The `GgufSettings` that a family reads."""

    def __init__(self, header: Header, tensor_names: Collection[str], vocab_size: int) -> None:
        self._header, self._tensor_names, self._read = header, tensor_names, set[str]()
        self.architecture, self.vocab_size = read_architecture_name(header), vocab_size
        # Layers that guess further tokens come last, and are not run.
        self.num_layers = self.size("block_count") - self.get("nextn_predict_layers", int, 0)
        if not 0 < self.num_layers <= len(tensor_names):
            raise damaged(header.path, f"its tensors cannot make {self.num_layers} layers")

    def has_tensor(self, name: str) -> bool:
        return name in self._tensor_names

    def get(self, key: str, kind: type[Value], default: Value = REQUIRED) -> Value:
        self._read.add(key)
        return self._header.get(self._full(key), kind, default)

    def size(self, key: str, default: int = REQUIRED) -> int:
        if not 0 < (value := self.get(key, int, default)) <= _MAX_SIZE:
            raise self._damaged(key, value)
        return value

    def positive(self, key: str, default: float = REQUIRED) -> float:
        if (value := self.get(key, float, default)) <= 0:
            raise self._damaged(key, value)
        return value

    def by_layer(self, key: str, kind: type[Value]) -> list[Value] | None:
        if not self._has(key):
            return None
        if not self._header.is_list(self._full(key)):
            return [self.get(key, kind)] * self.num_layers
        values = self._header.get_list(self._full(key), kind)[: self.num_layers]
        if len(values) < self.num_layers:
            raise self._damaged(key, "too short")
        return values

    def sizes(self, key: str, default: int = REQUIRED) -> list[int]:
        values = self.by_layer(key, int) or [self.size(key, default)] * self.num_layers
        for value in values:
            if not 0 < value <= _MAX_SIZE:
                raise self._damaged(key, value)
        return values

    def pattern(self, period: int) -> list[bool]:
        key = "attention.sliding_window_pattern"
        if self._has(key) and self._header.is_list(self._full(key)):
            return self.by_layer(key, bool) or []
        period = self.size(key, period)
        return [(index + 1) % period > 0 for index in range(self.num_layers)]

    def rope(self, truncates: bool = True) -> dict[str, Any]:
        rope: dict[str, Any] = {"rope_theta": self.positive("rope.freq_base", 10_000.0)}
        kind = self.get("rope.scaling.type", str, "linear")
        if kind not in ("none", "linear", "yarn"):
            raise self._unsupported(f"the RoPE scaling {kind[:100]!r}")
        key = "rope.scaling.factor" if self._has("rope.scaling.factor") else "rope.scale_linear"
        if kind == "none" or self.get(key, float, 0.0) in (0, 1):
            return rope | {"rope_type": "default"}
        rope |= {"rope_type": kind, "factor": self.positive(key)}
        if kind == "yarn":
            original = max(0, self.get("rope.scaling.original_context_length", int, 0))
            rope["original_max_position_embeddings"] = original or self.size("context_length")
            rope["truncate"] = self.get("rope.scaling.yarn_truncate", bool, truncates)
            for key, name in _YARN_KEYS.items():
                if self._has(f"rope.scaling.{key}"):
                    rope[name] = self.positive(f"rope.scaling.{key}")
        return rope

    def refuse_unread(self, head_size: int) -> None:
        """Refuse a setting that changes the model, unless the family has read it."""
        usual: dict[str, tuple[str, Any]] = {
            "expert_count": ("a mixture of experts", 0),
            "attention.causal": ("bidirectional attention", True),
            "rope.dimension_count": ("partial rotary embeddings", head_size),
            "rope.scaling.yarn_log_multiplier": ("DeepSeek's variant of YaRN", 0.0),
            "rope.scaling.attn_factor": ("a factor on RoPE", 1.0),
        }
        for key, (feature, value) in usual.items():
            if key not in self._read and self.get(key, type(value), value) != value:
                raise self._unsupported(feature)
        scale = self.get("attention.scale", float, 0.0)
        if scale and not math.isclose(scale, head_size**-0.5, rel_tol=1e-5):
            raise self._unsupported("its own scale of attention")

    def _full(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def _has(self, key: str) -> bool:
        return self._full(key) in self._header

    def _damaged(self, key: str, value: object) -> UnsupportedModelError:
        return damaged(self._header.path, f"{self._full(key)} is {value}")

    def _unsupported(self, feature: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{self._header.path} needs {feature}, which the torch engine does not implement for "
            f"{self.architecture}: try the model's safetensors with engine=vllm"
        )
