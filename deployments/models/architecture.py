"""A model as plain data, which both plain torch and the compiled kernels run.

A layer adds to the residual stream what its mixer makes of the tokens so far, and then what its
feed-forward parts make of each token. Each part reads the stream through its own RMS `norm`, and
may pass its result through a `post_norm`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from deployments.models.places import Places
from deployments.models.rope import Rope

Part = TypeVar("Part")
# gelu is the form with tanh. clipped_silu is gpt-oss's: it clips the gate and the other factor at
# 7, takes gate * sigmoid(1.702 * gate), and adds 1 to the other.
Activation = Literal["silu", "gelu", "clipped_silu"]


@dataclass(frozen=True, slots=True)
class Vector:
    size: int
    places: Places


@dataclass(frozen=True, slots=True)
class Matrix:
    outputs: int
    inputs: int
    places: Places
    bias: Vector | None = None
    count: int = 1  # Experts have a matrix each, and their biases lie one after another.
    is_exact: bool = False  # It is small and errors in it are costly, so it is never quantised.


class Heads(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_size: int


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None
    window: int | None  # how many positions a token sees; None is all
    norm: Vector
    query: Matrix
    # Without these two, it reads the KV of the last layer that has them and has the same window.
    key: Matrix | None
    value: Matrix | None
    output: Matrix
    gate: Matrix | None = None  # Its sigmoid multiplies what was attended to.
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    normalises_values: bool = False
    sinks: Vector | None = None  # For each head, the score of a key whose value is zero.
    post_norm: Vector | None = None

    @cached_property
    def heads(self) -> Heads:
        return Heads(self.num_heads, self.num_kv_heads, self.head_size)


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """A recurrent mixer. Each value head remembers a matrix that maps keys to values."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    # Whether value heads take the key heads in turn (0, 1, 0, 1) and not in runs (0, 0, 1, 1).
    cycles_keys: bool
    norm: Vector
    qkv: Matrix
    gate: Matrix
    beta: Matrix  # through a sigmoid: how much of a new value is written
    alpha: Matrix  # The memory decays by exp(decay * softplus(alpha + alpha_bias)).
    conv: Vector  # [width, channels], over the last few tokens' qkv
    decay: Vector
    alpha_bias: Vector
    head_norm: Vector
    output: Matrix

    @property
    def state_size(self) -> int:
        """The floats that it keeps: the last tokens' qkv, then [value heads, value, key]."""
        memory = self.num_value_heads * self.value_size * self.key_size
        return (self.conv_width - 1) * self.qkv.outputs + memory


@dataclass(frozen=True, kw_only=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    activation: Activation
    norm: Vector
    gate: Matrix
    up: Matrix
    down: Matrix
    share: Matrix | None = None  # One output, whose sigmoid multiplies the result.
    post_norm: Vector | None = None


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Each token takes the MLPs that the router scores highest, weighted by their softmax."""

    activation: Activation
    num_active: int
    normalises: bool  # The softmax is over the chosen ones, and not over all.
    norm: Vector
    router: Matrix
    gate: Matrix
    up: Matrix
    down: Matrix
    router_norm: Vector | None = None  # if the router does not read through `norm`
    router_scale: float = 1.0
    scales: Vector | None = None  # of each expert's result
    post_norm: Vector | None = None


@dataclass(frozen=True, kw_only=True)
class LayerInput:
    """Adds post_norm(down(gelu(gate(stream)) * this layer's slice of `LayerInputs`))."""

    gate: Matrix
    down: Matrix
    post_norm: Vector


@dataclass(frozen=True, kw_only=True)
class LayerInputs:
    """A second embedding, with a slice for each layer. A projection of the first is mixed in."""

    embedding: Matrix
    projection: Matrix
    norm: Vector


@dataclass(frozen=True)
class Layer:
    mixer: SelfAttention | GatedDelta
    mlp: Mlp | None = None
    experts: Experts | None = None
    post_norm: Vector | None = None  # of the sum of those two
    layer_input: LayerInput | None = None
    scale: Vector | None = None  # one number, by which the whole stream is multiplied at the end

    @property
    def attention(self) -> SelfAttention | None:
        return self.mixer if isinstance(self.mixer, SelfAttention) else None

    @property
    def delta(self) -> GatedDelta | None:
        return self.mixer if isinstance(self.mixer, GatedDelta) else None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    hidden_size: int
    vocab_size: int
    max_context: int
    norm_eps: float
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Vector
    head: Matrix
    embedding_scale: float = 1.0
    layer_inputs: LayerInputs | None = None
    logit_cap: float | None = None  # Logits become cap * tanh(logits / cap).
    frees_windows: bool = True  # False keeps the KV that has left a window, as a full layer does.
    unused: tuple[str, ...] = ()  # the starts of the names of tensors that it has no use for

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def last_writer(self) -> int:
        """The last layer that caches anything. After it, only tokens that need logits matter."""
        return max(n for n, at in enumerate(self.layers) if not at.attention or at.attention.key)

    @cached_property
    def matrix_numbers(self) -> dict[Matrix, int]:
        """Adapters list their updates by these."""
        return {matrix: n for n, matrix in enumerate(dict.fromkeys(self.parts(Matrix)))}

    def parts(self, kind: type[Part]) -> list[Part]:
        """List all the parts of one type, such as every `Matrix`."""
        return [part for part in _walk(self) if isinstance(part, kind)]


def _walk(part: object) -> Iterator[object]:
    if isinstance(part, tuple):
        for each in part:
            yield from _walk(each)
    elif is_dataclass(part) and not isinstance(part, Places | Rope):
        yield part
        for field in fields(part):
            yield from _walk(getattr(part, field.name))
