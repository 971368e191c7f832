"""The forward pass in plain torch, over one flattened batch.

The residual stream, norms, rotations and recurrent state are float32 in every dtype. Only weight
products and attention run in the kernel's own precision.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.adapter_files import LowRank
from deployments.engines.torch_engine.attention.trial import choose_attention
from deployments.engines.torch_engine.cache_tensors import CacheShape, CacheTensors
from deployments.engines.torch_engine.device import upload_indices
from deployments.engines.torch_engine.model.delta import DeltaMixer
from deployments.engines.torch_engine.model.feed_forward import ExpertsPart, LayerInputPart, MlpPart
from deployments.engines.torch_engine.model.linear import Kernel, Linear
from deployments.engines.torch_engine.model.loader import Loader, Norm
from deployments.engines.torch_engine.model.lora import Adapting, Updates
from deployments.engines.torch_engine.model.rows import Rows
from deployments.engines.torch_engine.model.self_attention import AttentionMixer
from deployments.engines.torch_engine.model.weights import Weights
from deployments.models.architecture import Architecture, GatedDelta, Layer, LayerInputs, Matrix

Mixer = AttentionMixer | DeltaMixer


class Model:
    def __init__(self, arch: Architecture, weights: Weights, kernel: Kernel) -> None:
        self._arch, self._device = arch, kernel.device
        self._dtype, self._adapting = kernel.activations, Adapting(arch)
        load, shape = Loader(weights, kernel, arch.norm_eps, self._adapting), CacheShape(arch)
        self._embedding = load.table(arch.embedding)
        is_tied = weights.has_tied_head
        self._head = kernel.linear(self._embedding) if is_tied else load.linear(arch.head)
        self._norm = load.norm(arch.norm)
        self._layer_inputs = _LayerInputs(arch.layer_inputs, load) if arch.layer_inputs else None
        backends = {
            kind: choose_attention(each.heads, kernel.activations, kernel.device, bool(each.sinks))
            for kind, each in shape.attention.items()
        }
        self._mixers: list[Mixer] = [
            DeltaMixer(layer.mixer, slot, load)
            if isinstance(layer.mixer, GatedDelta)
            else AttentionMixer(layer.mixer, slot, backends[slot.kind], load)
            for layer, slot in zip(arch.layers, shape.slots, strict=True)
        ]
        self._feed_forwards = [_FeedForward(layer, load) for layer in arch.layers]

    def prepare(self, updates: Mapping[Matrix, LowRank]) -> Updates:
        """Return an adapter for `forward`. Any thread may call this."""
        numbers, where = self._arch.matrix_numbers, (self._device, self._dtype)
        return {numbers[m]: LowRank(a.to(*where), b.to(*where)) for m, (a, b) in updates.items()}

    def forward(
        self, spans: Sequence[Span], cache: CacheTensors, adapters: Mapping[str, Updates] = {}
    ) -> Tensor:
        """Write the spans' KV and state, and return the hidden state of each span's outputs."""
        arch = self._arch
        rows = Rows(spans, cache, arch.vocab_size, self._device)
        self._adapting.follow(rows.batch.spans, adapters)
        tokens = upload_indices(rows.batch.tokens, self._device)
        hidden = self._embedding.index_select(0, tokens).float() * arch.embedding_scale
        inputs = hidden.new_empty(len(hidden), arch.num_layers, 0)
        if self._layer_inputs:
            inputs = self._layer_inputs(tokens, hidden)
        for index, mixer in enumerate(self._mixers):
            mixed = mixer.remember(hidden, rows)
            if index == arch.last_writer:
                hidden, inputs, mixed = rows.drop_others(hidden, inputs, mixed)
                if adapters:
                    self._adapting.follow(rows.batch.outputs(), adapters)
            if not len(hidden):
                break
            hidden += mixer.answer(mixed, rows)
            self._feed_forwards[index].update(hidden, inputs[:, index])
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self._arch.vocab_size)
        return self._head(self._norm(hidden)).float()


class _FeedForward:
    """All of a layer that follows its mixer."""

    def __init__(self, spec: Layer, load: Loader) -> None:
        self._parts: list[Linear] = [MlpPart(spec.mlp, load)] if spec.mlp else []
        self._parts += [ExpertsPart(spec.experts, load)] if spec.experts else []
        self._post_norm = load.post_norm(spec.post_norm)
        self._layer_input = LayerInputPart(spec.layer_input, load) if spec.layer_input else None
        self._scale = load.vector(spec.scale) if spec.scale else None

    def update(self, hidden: Tensor, layer_input: Tensor) -> None:
        first, *others = (part(hidden) for part in self._parts)
        hidden += self._post_norm(sum(others, first))
        if self._layer_input:
            hidden += self._layer_input(hidden, layer_input)
        if self._scale is not None:
            hidden *= self._scale


class _LayerInputs:
    def __init__(self, spec: LayerInputs, load: Loader) -> None:
        self._table, self._projection = load.table(spec.embedding), load.linear(spec.projection)
        self._norm, self._size = Norm(load.vector(spec.norm), load.norm_eps), spec.norm.size
        self._dtype = load.kernel.activations

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Return [tokens, layers, size]."""
        shape = len(tokens), -1, self._size
        projected = self._projection(embedded.to(self._dtype)).float() * embedded.shape[1] ** -0.5
        own = self._table.index_select(0, tokens).float() * self._size**0.5
        return self._norm(projected.view(shape)).add_(own.view(shape)).mul_(0.5**0.5)
