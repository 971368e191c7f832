"""A model's weights, from safetensors or GGUF files, read one tensor at a time."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from deployments.engines.torch_engine.model.gguf_tensors import GgufTensors
from deployments.engines.torch_engine.model.quantised import Quantised, quantise
from deployments.engines.torch_engine.model.safetensors_files import Safetensors
from deployments.models.architecture import Architecture, Matrix, Vector
from deployments.models.config import UnsupportedModelError
from deployments.models.places import Place
from deployments.startup.gguf_model.index import is_gguf
from deployments.startup.weight_files import weight_files

__all__ = ["Weights", "check_quantization", "weight_files"]

logger = logging.getLogger(__name__)

_BLOCK = 32  # weights in a block of Q8_0 or Q4_0


def check_quantization(model_dir: Path, quantization: str | None) -> None:
    if quantization and is_gguf(model_dir):
        raise UnsupportedModelError(
            f"quantization={quantization} is for safetensors, and a GGUF file is served in its own "
            f"format: leave the setting out, or choose a file that is {quantization.upper()}"
        )


class Weights:
    """Finds each weight of an architecture in the files, which may hold nothing else."""

    def __init__(
        self, arch: Architecture, model_dir: Path, quantization: str | None = None
    ) -> None:
        check_quantization(model_dir, quantization)
        self.files, self.quantization = weight_files(model_dir), quantization
        self._is_gguf = is_gguf(model_dir)
        self._tensors = GgufTensors(model_dir) if self._is_gguf else Safetensors(self.files)
        self.is_quantised = self._tensors.is_quantised or quantization is not None
        self._check_names(arch)
        self._head = self._find(arch.head)
        self.has_tied_head = self._head == self._find(arch.embedding)
        self._has_dequantised = False

    def vector(self, spec: Vector) -> Tensor:
        """Return it as float32, and flat."""
        place = self._find(spec)
        stored = self._read(place, place.name)
        values = stored.dequantise() if isinstance(stored, Quantised) else stored.float()
        values = values.reshape(place.shape)
        if place.conversion == "plus one":
            values = values + 1
        elif place.conversion == "minus exp":
            values = -values.exp()
        elif place.conversion == "transpose":
            values = values.T
        return (values[..., place.rows.indices()] if place.rows else values).flatten()

    def stored(self, spec: Matrix) -> Iterator[Tensor | Quantised]:
        """Yield [outputs, inputs], once for each expert. A quantised one stays in its blocks."""
        place = self._find(spec)
        rows = place.rows.indices() if place.rows else None
        # An error in the head goes straight into the logits, so it keeps eight bits.
        format = "Q8_0" if place == self._head else (self.quantization or "").upper()
        quantises = self.quantization and not spec.is_exact and spec.inputs % _BLOCK == 0
        for matrix in self._experts(spec, place):
            matrix = matrix if rows is None else matrix[rows]
            yield quantise(matrix, format) if quantises and isinstance(matrix, Tensor) else matrix

    def stored_dtype(self, spec: Matrix) -> torch.dtype | None:
        """Return None for one that is quantised, or will be."""
        if self.quantization and spec.inputs % _BLOCK == 0:
            return None
        stored = next(self._experts(spec, self._find(spec)))
        return stored.dtype if isinstance(stored, Tensor) else None

    def dense(self, spec: Matrix, dtype: torch.dtype = torch.float32) -> Iterator[Tensor]:
        """Like `stored`, for code that cannot read blocks. Those are unpacked to `dtype`."""
        for matrix in self.stored(spec):
            if isinstance(matrix, Quantised) and not self._has_dequantised:
                self._has_dequantised = True
                logger.warning(
                    "The weights are dequantised while loading, so they save neither memory nor "
                    "time. Only the compiled CPU kernels keep them quantised, and not with "
                    "dtype=float32"
                )
            yield matrix.dequantise(dtype) if isinstance(matrix, Quantised) else matrix

    def _experts(self, spec: Matrix, place: Place) -> Iterator[Tensor | Quantised]:
        names = _names(spec, place)
        for name in names:
            stack = self._read(place, name)
            if isinstance(stack, Tensor):
                stack = stack.reshape(place.shape)
                stack = stack.mT if place.conversion == "transpose" else stack
                yield from stack.reshape(-1, *stack.shape[-2:])
                continue
            size = stack.shape[0] * len(names) // spec.count
            yield from (stack[start : start + size] for start in range(0, stack.shape[0], size))

    def _find(self, spec: Matrix | Vector) -> Place:
        return spec.places.find(self._tensors.names, self._is_gguf)

    def _read(self, place: Place, name: str) -> Tensor | Quantised:
        if not place.fits(shape := self._tensors.shape(name)):
            raise UnsupportedModelError(
                f"the weight {name} has shape {shape}, but the config implies {place.shape}"
            )
        return self._tensors.read(name)

    def _check_names(self, arch: Architecture) -> None:
        specs: list[Matrix | Vector] = [*arch.parts(Matrix), *arch.parts(Vector)]
        needed = {name for spec in specs for name in _names(spec, self._find(spec))}
        if missing := needed - self._tensors.names:
            raise UnsupportedModelError(f"the weight {min(missing)} is missing")
        left = self._tensors.names - needed
        if names := sorted(name for name in left if not name.startswith(arch.unused)):
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise UnsupportedModelError(f"unexpected weights: {', '.join(names[:5])}{more}")


def _names(spec: Matrix | Vector, place: Place) -> list[str]:
    count = spec.count if isinstance(spec, Matrix) and "{expert}" in place.name else 1
    return [place.name.format(expert=expert) for expert in range(count)]
