"""Turns an architecture's weights into functions of tensors, on the kernel's device."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.torch_engine.model.linear import Kernel, Linear
from deployments.engines.torch_engine.model.lora import Adapting
from deployments.engines.torch_engine.model.weights import Weights
from deployments.models.architecture import Matrix, Vector


@dataclass(frozen=True)
class Loader:
    weights: Weights
    kernel: Kernel
    norm_eps: float
    adapting: Adapting

    def vector(self, spec: Vector) -> Tensor:
        return self.weights.vector(spec).to(self.kernel.device, copy=True)

    def table(self, spec: Matrix) -> Tensor:
        """Return an embedding. It is copied, so that no request waits for a page of the file."""
        [table] = self.weights.dense(spec, self.kernel.activations)
        return table.to(self.kernel.device, copy=True)

    def linear(self, *specs: Matrix) -> Linear:
        """Join the matrices into one product, which adapters may add to."""
        [linear] = self.linears(*specs)
        return self.adapting.wrap(linear, specs)

    def linears(self, *specs: Matrix) -> list[Linear]:
        """Join them for each expert. Either all the matrices have a bias, or none has."""
        biases = [self.weights.vector(s.bias).view(s.count, -1) for s in specs if s.bias]
        joined = torch.cat(biases, dim=1) if biases else [None] * specs[0].count
        experts = zip(*(self.weights.dense(s, self.kernel.activations) for s in specs), strict=True)
        return [
            self.kernel.linear(torch.cat(matrices), bias)
            for matrices, bias in zip(experts, joined, strict=True)
        ]

    def norm(self, spec: Vector) -> "Norm":
        """Return a norm whose result is for a product."""
        return Norm(self.vector(spec), self.norm_eps, self.kernel.activations)

    def post_norm(self, spec: Vector | None) -> Linear:
        """Return a norm whose result is float32, or a function that changes nothing."""
        if spec is None:
            return lambda x: x
        norm = Norm(self.vector(spec), self.norm_eps)
        return lambda x: norm(x.float())


class Norm:
    """RMS norm over the last axis, of float32."""

    def __init__(self, scale: Tensor, eps: float, dtype: torch.dtype = torch.float32) -> None:
        self._scale, self._eps, self._dtype = scale, scale.new_tensor(eps), dtype
        self._inverse_size = 1 / scale.shape[-1]

    def __call__(self, x: Tensor) -> Tensor:
        # On a CPU this takes fewer passes over `x` than F.rms_norm.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        factor = torch.addcmul(self._eps, length, length, value=self._inverse_size).rsqrt_()
        return (x * factor).mul_(self._scale).to(self._dtype)


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")
