"""A model's safetensors files, read one tensor at a time."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.quantised import Quantised, quantise
from deployments.startup.model_config import UnsupportedModelError
from deployments.startup.weight_files import weight_files

__all__ = ["Weights", "weight_files"]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Weights:
    """Hands out each tensor once, so that whatever the model did not ask for can be refused."""

    def __init__(self, model_dir: Path, quantization: str | None = None) -> None:
        self.files = weight_files(model_dir)
        self.quantization = quantization
        self.is_quantised = quantization is not None
        self._unread: dict[str, Path] = {}
        for file in self.files:
            try:
                with safe_open(file, framework="pt") as tensors:
                    names = tensors.keys()
            except SafetensorError as error:
                raise UnsupportedModelError(f"cannot read {file}: {error}") from error
            # Older checkpoints store RoPE's frequencies, which follow from the config.
            self._unread |= {n: file for n in names if not n.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self.take_stored(name, *shape)
        return stored.dequantise() if isinstance(stored, Quantised) else stored

    def take_stored(self, name: str, *shape: int) -> Tensor | Quantised:
        """Like `take`, but a quantised matrix stays in its blocks."""
        if name not in self._unread:
            raise UnsupportedModelError(f"the weight {name} is missing")
        with safe_open(self._unread.pop(name), framework="pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.dtype not in _FLOATS:
            raise UnsupportedModelError(f"the weight {name} has the unsupported {tensor.dtype}")
        if tensor.shape != shape:
            raise UnsupportedModelError(
                f"the weight {name} has shape {tuple(tensor.shape)}, but the config implies {shape}"
            )
        if self.quantization and len(shape) == 2 and shape[1] % 32 == 0:
            return quantise(tensor, self.quantization.upper())
        return tensor

    def take_embedding_and_head(self, arch: Architecture) -> tuple[Tensor, Tensor]:
        """Return one tensor twice if the head is tied to the embedding."""
        shape = arch.vocab_size, arch.hidden_size
        embedding = self.take("model.embed_tokens.weight", *shape)
        # As in transformers, a stored head wins over a config that calls it tied.
        if arch.tied_head and "lm_head.weight" not in self._unread:
            return embedding, embedding
        return embedding, self.take("lm_head.weight", *shape)

    def refuse_leftovers(self) -> None:
        if names := sorted(self._unread):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise UnsupportedModelError(f"unexpected weights: {', '.join(names[:5])}{more}")
