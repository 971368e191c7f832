"""A model's weights, from safetensors or GGUF files, read one tensor at a time."""

import logging
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.gguf_tensors import map_tensor
from deployments.engines.torch_engine.model.quantised import Quantised, quantise
from deployments.startup.gguf_model.index import FLOAT_FORMATS, StoredTensor, is_gguf, read_index
from deployments.startup.model_config import UnsupportedModelError
from deployments.startup.weight_files import weight_files

__all__ = ["Weights", "check_quantization", "weight_files"]

logger = logging.getLogger(__name__)

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BLOCK = 32  # weights in a block of Q8_0 or Q4_0


def check_quantization(model_dir: Path, quantization: str | None) -> None:
    if quantization and is_gguf(model_dir):
        raise UnsupportedModelError(
            f"quantization={quantization} is for safetensors, and a GGUF file is served in its own "
            f"format: leave the setting out, or choose a file that is {quantization.upper()}"
        )


class Weights:
    """Hands out each tensor once, so that whatever the model did not ask for can be refused."""

    def __init__(self, model_dir: Path, quantization: str | None = None) -> None:
        check_quantization(model_dir, quantization)
        self.files = weight_files(model_dir)
        self.quantization = quantization
        self._unread: dict[str, Path | StoredTensor]
        if is_gguf(model_dir):
            index = read_index(model_dir)
            self._unread = dict(index.tensors)
            self.is_quantised = any(each not in FLOAT_FORMATS for each in index.formats)
        else:
            self._unread = {name: file for file in self.files for name in _tensor_names(file)}
            self.is_quantised = quantization is not None
        self._head_name = _HEAD if _HEAD in self._unread else _EMBEDDING
        self._has_dequantised = False

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self.take_stored(name, *shape)
        if not isinstance(stored, Quantised):
            return stored
        if not self._has_dequantised:
            self._has_dequantised = True
            logger.warning(
                "The weights are dequantised while loading, so they save neither memory nor time. "
                "Only the compiled CPU kernels keep them quantised, and not with dtype=float32"
            )
        return stored.dequantise()

    def take_stored(self, name: str, *shape: int) -> Tensor | Quantised:
        """Like `take`, but a quantised matrix stays in its blocks."""
        if name not in self._unread:
            raise UnsupportedModelError(f"the weight {name} is missing")
        place = self._unread.pop(name)
        if isinstance(place, StoredTensor):
            stored = map_tensor(self.files[place.shard], place)
        else:
            stored = _read_tensor(place, name)
        if stored.shape != shape:
            raise UnsupportedModelError(
                f"the weight {name} has shape {tuple(stored.shape)}, but the config implies {shape}"
            )
        fits_blocks = len(shape) == 2 and shape[1] % _BLOCK == 0
        if self.quantization and fits_blocks and isinstance(stored, Tensor):
            # An error in the head goes straight into the logits, so it keeps eight bits.
            is_head = name == self._head_name
            return quantise(stored, "Q8_0" if is_head else self.quantization.upper())
        return stored

    def take_embedding_and_head(self, arch: Architecture) -> tuple[Tensor, Tensor]:
        """Return one tensor twice if the head is tied to the embedding."""
        shape = arch.vocab_size, arch.hidden_size
        embedding = self.take(_EMBEDDING, *shape)
        # As in transformers, a stored head wins over a config that calls it tied.
        if arch.tied_head and _HEAD not in self._unread:
            return embedding, embedding
        return embedding, self.take(_HEAD, *shape)

    def refuse_leftovers(self) -> None:
        if names := sorted(self._unread):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise UnsupportedModelError(f"unexpected weights: {', '.join(names[:5])}{more}")


def _tensor_names(file: Path) -> list[str]:
    try:
        with safe_open(file, framework="pt") as tensors:
            names = tensors.keys()
    except SafetensorError as error:
        raise UnsupportedModelError(f"cannot read {file}: {error}") from error
    # Older checkpoints store RoPE's frequencies, which follow from the config.
    return [name for name in names if not name.endswith("rotary_emb.inv_freq")]


def _read_tensor(file: Path, name: str) -> Tensor:
    with safe_open(file, framework="pt") as tensors:
        tensor: Tensor = tensors.get_tensor(name)
    if tensor.dtype not in _FLOATS:
        raise UnsupportedModelError(f"the weight {name} has the unsupported {tensor.dtype}")
    return tensor
