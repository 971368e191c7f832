"""The forward pass of the Llama family, over one flattened batch.

The residual stream, norms and rotations are float32 in every dtype. Only weight products and
attention run in the kernel's own precision.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.attention.trial import choose_attention
from deployments.engines.torch_engine.batch import Batch
from deployments.engines.torch_engine.device import upload, upload_indices
from deployments.engines.torch_engine.kv import PagedKV
from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.linear import Kernel, Linear
from deployments.engines.torch_engine.model.rope import pair_up, rotate_
from deployments.engines.torch_engine.model.weights import Weights


class Model:
    def __init__(self, arch: Architecture, weights: Weights, kernel: Kernel) -> None:
        self._arch = arch
        self._kernel = kernel
        embedding, head = weights.take_embedding_and_head(arch)
        # A dequantised one comes as float32, which would take twice the memory that it needs.
        dtype = kernel.activations if weights.is_quantised else embedding.dtype
        # Copied, so that no request waits for a page of the file.
        self._embedding = embedding.to(kernel.device, dtype, copy=True)
        self._head = kernel.linear(self._embedding if head is embedding else head)
        self._norm = Norm(weights.take("model.norm.weight", arch.hidden_size), arch, kernel)
        self._layers = [Layer(index, arch, weights, kernel) for index in range(arch.num_layers)]
        weights.refuse_leftovers()
        self._attention = choose_attention(arch, kernel.activations, kernel.device)

    def forward(self, spans: Sequence[Span], kv: PagedKV) -> Tensor:
        """Write the spans' KV, and return the hidden state of each span's outputs."""
        arch, device = self._arch, self._kernel.device
        batch = Batch(spans, kv, arch.vocab_size)
        rows = upload_indices(batch.rows, device)
        freqs_cis = upload(arch.rope.freqs_cis(torch.tensor(batch.positions)), device)
        hidden = self._embedding.index_select(0, upload_indices(batch.tokens, device)).float()
        keeps_all = len(batch.kept) == len(batch.tokens)
        whole_layers = self._layers if keeps_all else self._layers[:-1]
        windows = {layer.window for layer in whole_layers}
        plans = {window: self._attention.plan(batch, batch.spans, kv, window) for window in windows}
        for layer in whole_layers:
            queries = layer.project(hidden, freqs_cis, kv, rows)
            layer.update(hidden, plans[layer.window].run(layer.index, queries))
        if keeps_all:
            return hidden

        # Once the last layer's KV is written, only the tokens that need logits still matter.
        last, kept = self._layers[-1], upload_indices(batch.kept, device)
        queries = last.project(hidden, freqs_cis, kv, rows)
        hidden = hidden.index_select(0, kept)
        if batch.kept:
            plan = self._attention.plan(batch, batch.outputs(), kv, last.window)
            last.update(hidden, plan.run(last.index, queries.index_select(0, kept)))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self._arch.vocab_size)
        return self._head(self._norm(hidden)).float()


class Layer:
    def __init__(self, index: int, arch: Architecture, weights: Weights, kernel: Kernel) -> None:
        self.index = index
        self.window = arch.windows[index]
        self._arch = arch
        hidden, size, mlp = arch.hidden_size, arch.head_size, arch.mlp_size
        q_size, kv_size = arch.num_heads * size, arch.num_kv_heads * size

        def take(name: str, *shape: int) -> Tensor:
            tensor = weights.take(f"model.layers.{index}.{name}", *shape)
            is_rotated = name.startswith(("self_attn.q_", "self_attn.k_"))
            return pair_up(tensor, size) if is_rotated else tensor

        def fuse(inputs: int, outputs: dict[str, int], has_bias: bool) -> Linear:
            weight = torch.cat([take(f"{name}.weight", n, inputs) for name, n in outputs.items()])
            if not has_bias:
                return kernel.linear(weight)
            bias = torch.cat([take(f"{name}.bias", n) for name, n in outputs.items()])
            return kernel.linear(weight, bias)

        qkv = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
        self._attention_norm = Norm(take("input_layernorm.weight", hidden), arch, kernel)
        self._qkv = fuse(hidden, qkv, arch.qkv_bias)
        self._output = fuse(q_size, {"self_attn.o_proj": hidden}, arch.output_bias)
        self._mlp_norm = Norm(take("post_attention_layernorm.weight", hidden), arch, kernel)
        self._gate_up = fuse(hidden, {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}, arch.mlp_bias)
        self._down = fuse(mlp, {"mlp.down_proj": hidden}, arch.mlp_bias)
        self._qk_norm = None
        if arch.qk_norm:
            q_scale = take("self_attn.q_norm.weight", size).expand(arch.num_heads, size)
            k_scale = take("self_attn.k_norm.weight", size).expand(arch.num_kv_heads, size)
            self._qk_norm = Norm(torch.cat([q_scale, k_scale]), arch, kernel)

    def project(self, hidden: Tensor, freqs_cis: Tensor, kv: PagedKV, rows: Tensor) -> Tensor:
        """Write the tokens' KV, and return their queries: [tokens, kv heads, group, head size]."""
        arch = self._arch
        heads = self._qkv(self._attention_norm(hidden)).float().unflatten(1, (-1, arch.head_size))
        queries_and_keys = heads[:, : -arch.num_kv_heads]
        if self._qk_norm:
            queries_and_keys.copy_(self._qk_norm(queries_and_keys))
        if arch.rotates[self.index]:
            rotate_(queries_and_keys, freqs_cis)
        heads = heads.to(kv.dtype)
        kv.write(self.index, rows, heads[:, arch.num_heads :])
        return torch.unflatten(heads[:, : arch.num_heads], 1, (arch.num_kv_heads, -1))

    def update(self, hidden: Tensor, attended: Tensor) -> None:
        """Add the attention's output, and then the MLP's, to `hidden` in place."""
        hidden += self._output(attended)
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, dim=1)
        hidden += self._down(F.silu(gate).mul_(up))


class Norm:
    """RMS norm over the last axis, from float32 to the kernel's activations."""

    def __init__(self, scale: Tensor, arch: Architecture, kernel: Kernel) -> None:
        self._scale = scale.to(kernel.device, torch.float32, copy=True)
        self._eps = torch.tensor(arch.norm_eps, dtype=torch.float32, device=kernel.device)
        self._inverse_size = 1 / scale.shape[-1]
        self._dtype = kernel.activations

    def __call__(self, x: Tensor) -> Tensor:
        # On a CPU this takes fewer passes over `x` than F.rms_norm.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        factor = torch.addcmul(self._eps, length, length, value=self._inverse_size).rsqrt_()
        return (x * factor).mul_(self._scale).to(self._dtype)
