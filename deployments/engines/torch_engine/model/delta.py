"""A gated delta layer. Each value head has a memory S, of [value size, key size], and for a token:

S *= decay;   S += outer(beta * (value - S key), key);   output = S query
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.torch_engine.cache_tensors import Slot
from deployments.engines.torch_engine.model.loader import Loader, Norm
from deployments.engines.torch_engine.model.rows import Rows
from deployments.models.architecture import GatedDelta

_TOKENS_AT_ONCE = 64


class DeltaMixer:
    def __init__(self, spec: GatedDelta, slot: Slot, load: Loader) -> None:
        self._spec, self._number, self._dtype = spec, slot.number, load.kernel.activations
        matrices = spec.qkv, spec.gate, spec.beta, spec.alpha
        self._norm, self._project = load.norm(spec.norm), load.linear(*matrices)
        self._sizes = [matrix.outputs for matrix in matrices]
        self._conv = load.vector(spec.conv).view(spec.conv_width, -1)
        self._decay, self._alpha_bias = load.vector(spec.decay), load.vector(spec.alpha_bias)
        self._head_norm = Norm(load.vector(spec.head_norm), load.norm_eps)
        self._output = load.linear(spec.output)
        heads = torch.arange(spec.num_value_heads, device=load.kernel.device)
        in_runs = heads // (spec.num_value_heads // spec.num_key_heads)
        self._key_heads = heads % spec.num_key_heads if spec.cycles_keys else in_runs

    def remember(self, hidden: Tensor, rows: Rows) -> Tensor:
        """Write each segment's state, and return [tokens, value heads * value size]."""
        qkv, gate, beta, alpha = self._project(self._norm(hidden)).float().split(self._sizes, dim=1)
        beta, log_decay = beta.sigmoid(), self._decay * F.softplus(alpha + self._alpha_bias)
        assert rows.cache.states is not None
        states, outputs = rows.cache.states[:, self._number], []
        for first, count, source, target in rows.batches.segments:
            state = states[source]
            for start in range(first, first + count, _TOKENS_AT_ONCE):
                some = slice(start, min(first + count, start + _TOKENS_AT_ONCE))
                output, state = self._advance(state, qkv[some], beta[some], log_decay[some])
                outputs.append(output)
            states[target] = state
        return (self._head_norm(torch.cat(outputs)).flatten(1) * F.silu(gate)).to(self._dtype)

    def answer(self, mixed: Tensor, rows: Rows) -> Tensor:
        return self._output(mixed)

    def _advance(
        self, state: Tensor, qkv: Tensor, beta: Tensor, log_decay: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return [tokens, value heads, value size], and the state after those tokens."""
        spec, (count, channels) = self._spec, qkv.shape
        history = (spec.conv_width - 1) * channels
        inputs = torch.cat([state[:history].view(spec.conv_width - 1, channels), qkv])
        mixed = F.silu((inputs.unfold(0, spec.conv_width, 1) * self._conv.T).sum(dim=2))
        keys_end = 2 * spec.num_key_heads * spec.key_size
        both = mixed[:, :keys_end].view(count, 2, -1, spec.key_size)
        both = both * (both.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt()
        queries, keys = both[:, :, self._key_heads].permute(1, 2, 0, 3)
        values = mixed[:, keys_end:].view(count, -1, spec.value_size).transpose(0, 1)
        memory = state[history:].view(-1, spec.value_size, spec.key_size)
        queries = queries * spec.key_size**-0.5
        output, memory = _delta_rule(memory, queries, keys, values, beta.T, log_decay.T)
        return output.transpose(0, 1), torch.cat([inputs[count:].flatten(), memory.flatten()])


def _delta_rule(
    memory: Tensor, queries: Tensor, keys: Tensor, values: Tensor, beta: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Take several tokens at once. All but the memory are [heads, tokens, ...].

    What a token writes depends on what the earlier ones wrote, which is a triangular system.
    """
    so_far = log_decay.cumsum(dim=1)[:, :, None]  # [heads, tokens, 1]
    since_start = so_far.exp()
    between = (so_far - so_far.mT).clamp(max=0).exp().tril()  # from token j to token i
    missing = beta[:, :, None] * (values - since_start * (keys @ memory.mT))
    earlier = beta[:, :, None] * between * (keys @ keys.mT)
    written = torch.linalg.solve_triangular(earlier, missing, upper=False, unitriangular=True)
    output = since_start * (queries @ memory.mT) + (between * (queries @ keys.mT)) @ written
    return output, since_start[:, -1:] * memory + (written * between[:, -1, :, None]).mT @ keys
