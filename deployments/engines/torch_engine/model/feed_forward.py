"""The parts of a layer that take each token alone. Each returns what it adds to the stream."""

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.torch_engine.model.loader import Loader, gelu
from deployments.models.architecture import Activation, Experts, LayerInput, Mlp


class MlpPart:
    def __init__(self, spec: Mlp, load: Loader) -> None:
        self._activation = spec.activation
        self._norm, self._post_norm = load.norm(spec.norm), load.post_norm(spec.post_norm)
        self._gate_up, self._down = load.linear(spec.gate, spec.up), load.linear(spec.down)
        self._share = load.linear(spec.share) if spec.share else None

    def __call__(self, hidden: Tensor) -> Tensor:
        x = self._norm(hidden)
        result = self._down(_gate(self._gate_up(x), self._activation))
        return self._post_norm(result * self._share(x).sigmoid() if self._share else result)


class ExpertsPart:
    def __init__(self, spec: Experts, load: Loader) -> None:
        self._spec = spec
        self._norm, self._post_norm = load.norm(spec.norm), load.post_norm(spec.post_norm)
        self._router = load.linear(spec.router)
        self._router_norm = load.norm(spec.router_norm) if spec.router_norm else None
        self._scales = load.vector(spec.scales) if spec.scales else None
        self._gate_ups, self._downs = load.linears(spec.gate, spec.up), load.linears(spec.down)

    def __call__(self, hidden: Tensor) -> Tensor:
        spec, x = self._spec, self._norm(hidden)
        scores = self._router(self._router_norm(hidden) if self._router_norm else x).float()
        weights, chosen = (scores * spec.router_scale).softmax(dim=1).topk(spec.num_active)
        if spec.normalises:
            weights /= weights.sum(dim=1, keepdim=True)
        if self._scales is not None:
            weights *= self._scales[chosen]
        # Sorted by expert, so that each takes all its tokens at once. A GPU is waited for here.
        experts, order = chosen.flatten().sort(stable=True)
        groups = x[order // spec.num_active].split(experts.bincount().tolist())
        results = [
            self._downs[expert](_gate(self._gate_ups[expert](group), spec.activation))
            for expert, group in enumerate(groups)
            if len(group)
        ]
        by_token = torch.cat(results)[order.argsort()].view(*chosen.shape, -1)
        return self._post_norm((by_token * weights[:, :, None]).sum(dim=1))


class LayerInputPart:
    def __init__(self, spec: LayerInput, load: Loader) -> None:
        self._gate, self._down = load.linear(spec.gate), load.linear(spec.down)
        self._post_norm, self._dtype = load.post_norm(spec.post_norm), load.kernel.activations

    def __call__(self, hidden: Tensor, layer_input: Tensor) -> Tensor:
        gated = gelu(self._gate(hidden.to(self._dtype))) * layer_input
        return self._post_norm(self._down(gated.to(self._dtype)))


def _gate(gate_and_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=1)
    if activation == "clipped_silu":
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    return (F.silu(gate) if activation == "silu" else gelu(gate)).mul_(up)
