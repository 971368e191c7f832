"""`Model`'s interface, with one C call for the whole forward pass."""

from collections.abc import Sequence
from ctypes import c_bool
from itertools import accumulate

import torch
from torch import Tensor

from deployments.engines.scheduling.step import Span
from deployments.engines.torch_engine.batch import Batch
from deployments.engines.torch_engine.kv import PagedKV
from deployments.engines.torch_engine.model.architecture import Architecture
from deployments.engines.torch_engine.model.linear import DTYPES
from deployments.engines.torch_engine.model.rope import pair_up
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.native import structs
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.matrix import Packer
from deployments.engines.torch_engine.native.plan import Plan

_PARTIAL_HEADER = 16  # floats, as in c/attention.h


class NativeModel:
    """Runs one step at a time."""

    kv_dtype = torch.float16

    def __init__(self, arch: Architecture, weights: Weights, dtype: str, library: Library) -> None:
        if not library.fits(arch):
            raise ValueError(f"the model's sizes do not fit vectors of {library.lanes} floats")
        self._arch = arch
        self._library = library
        embedding, head = weights.take_embedding_and_head(arch)
        if dtype == "auto":  # A 16-bit checkpoint keeps its bits.
            dtype = "bfloat16" if embedding.dtype == torch.bfloat16 else "float16"
        self.dtype = dtype
        self._embedding = embedding.clone()  # so that no request waits for a page of the file
        self._packer = packer = Packer(library.lanes, DTYPES[dtype])
        layers = [_pack_layer(index, arch, weights, packer) for index in range(arch.num_layers)]
        self._struct = structs.Model(
            num_layers=arch.num_layers,
            num_heads=arch.num_heads,
            num_kv_heads=arch.num_kv_heads,
            head_size=arch.head_size,
            hidden_size=arch.hidden_size,
            norm_eps=arch.norm_eps,
            layers=(structs.Layer * len(layers))(*layers),
            norm=packer.vector(weights.take("model.norm.weight", arch.hidden_size)),
            head=packer.matrix(head),
            rotates=(c_bool * len(layers))(*arch.rotates),
        )
        weights.refuse_leftovers()
        self._scratch = torch.empty(0, dtype=torch.float32)

    def forward(self, spans: Sequence[Span], kv: PagedKV) -> Tensor:
        """Write the spans' KV, and return the hidden state of each span's outputs."""
        arch = self._arch
        batch = Batch(spans, kv, arch.vocab_size)
        body = {w: Plan(batch, kv.block_size, w, False) for w in set(arch.windows[:-1])}
        last = body.get(arch.windows[-1])
        if last is None or len(batch.kept) < len(batch.tokens):
            last = Plan(batch, kv.block_size, arch.windows[-1], True)
        plans = [*(body[window] for window in arch.windows[:-1]), last]
        hidden = self._embedding.index_select(0, torch.tensor(batch.tokens, dtype=torch.long))
        hidden = hidden.float()
        freqs_cis = arch.rope.freqs_cis(torch.tensor(batch.positions))
        step = structs.Step(
            num_tokens=len(batch.tokens),
            block_size=kv.block_size,
            threads=torch.get_num_threads(),
            rows_per_layer=kv.num_blocks * kv.block_size,
            kv=kv.address(arch.num_layers, arch.num_kv_heads, arch.head_size, self.kv_dtype),
            blocks=batch.blocks.buffer_info()[0],
            rows=batch.rows.buffer_info()[0],
            kept=batch.kept.buffer_info()[0],
            plans=(structs.Plan * len(plans))(*(plan.struct for plan in plans)),
            freqs_cis=freqs_cis.data_ptr(),
            hidden=hidden.data_ptr(),
            **self._reserve(len(batch.tokens), max(len(plan.queries) for plan in plans)),
        )
        self._library.forward(self._struct, step)
        return hidden[: len(batch.kept)]

    def logits(self, hidden: Tensor) -> Tensor:
        rows, threads = len(hidden), torch.get_num_threads()
        copy = torch.empty(rows, self._arch.hidden_size, dtype=torch.float32).copy_(hidden)
        logits = copy.new_empty(rows, self._struct.head.outputs)
        self._library.logits(self._struct, copy.data_ptr(), rows, logits.data_ptr(), threads)
        return logits[:, : self._arch.vocab_size]

    def _reserve(self, tokens: int, queries: int) -> dict[str, int]:
        """Return the addresses of a step's scratch arrays."""
        arch = self._arch
        sizes = {
            "normed": tokens * arch.hidden_size,
            "heads": tokens * (arch.num_heads + 2 * arch.num_kv_heads) * arch.head_size,
            "attended": tokens * arch.num_heads * arch.head_size,
            "gated": tokens * arch.mlp_size,
            "partials": queries * arch.num_heads * (_PARTIAL_HEADER + arch.head_size),
        }
        *offsets, total = accumulate(sizes.values(), initial=0)
        if total > len(self._scratch):
            self._scratch = self._scratch.new_empty(total)
        start, itemsize = self._scratch.data_ptr(), self._scratch.itemsize
        return {name: start + at * itemsize for name, at in zip(sizes, offsets, strict=True)}


def _pack_layer(index: int, arch: Architecture, weights: Weights, packer: Packer) -> structs.Layer:
    hidden, size, mlp = arch.hidden_size, arch.head_size, arch.mlp_size
    q_size, kv_size = arch.num_heads * size, arch.num_kv_heads * size

    def take(name: str, *shape: int) -> Tensor:
        tensor = weights.take(f"model.layers.{index}.{name}", *shape)
        is_rotated = name.startswith(("self_attn.q_", "self_attn.k_"))
        return pair_up(tensor, size) if is_rotated else tensor

    def fuse(inputs: int, outputs: dict[str, int], has_bias: bool) -> structs.Matrix:
        def join(kind: str, *shape: int) -> Tensor:
            parts = [take(f"{name}.{kind}", n, *shape) for name, n in outputs.items()]
            return packer.interleave(*parts) if "mlp.gate_proj" in outputs else torch.cat(parts)

        return packer.matrix(join("weight", inputs), join("bias") if has_bias else None)

    qkv = {"self_attn.q_proj": q_size, "self_attn.k_proj": kv_size, "self_attn.v_proj": kv_size}
    return structs.Layer(
        attention_norm=packer.vector(take("input_layernorm.weight", hidden)),
        mlp_norm=packer.vector(take("post_attention_layernorm.weight", hidden)),
        query_norm=packer.vector(take("self_attn.q_norm.weight", size)) if arch.qk_norm else None,
        key_norm=packer.vector(take("self_attn.k_norm.weight", size)) if arch.qk_norm else None,
        qkv=fuse(hidden, qkv, arch.qkv_bias),
        output=fuse(q_size, {"self_attn.o_proj": hidden}, arch.output_bias),
        gate_up=fuse(hidden, {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}, arch.mlp_bias),
        down=fuse(mlp, {"mlp.down_proj": hidden}, arch.mlp_bias),
    )
