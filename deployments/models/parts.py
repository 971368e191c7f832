"""The parts that most families share, under their usual names in safetensors and in GGUF."""

from dataclasses import dataclass, replace
from typing import Any

from deployments.models.architecture import (
    Activation,
    Architecture,
    Experts,
    Heads,
    Layer,
    Matrix,
    Mlp,
    SelfAttention,
    Vector,
)
from deployments.models.config import unsupported
from deployments.models.family import Config
from deployments.models.places import Conversion, Place, Places, Rows
from deployments.models.rope import Rope, max_context

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}


@dataclass(frozen=True)
class Parts:
    """Describes the parts of one layer, or of the model itself if it has no `layer`."""

    config: Config
    layer: int | None = None
    norms_lack_one: bool = False  # In safetensors, a norm's scale is stored less 1.
    gguf_pairs_rows: bool = False  # GGUF has the rows that rotate together as neighbours already.

    def places(self, own: Place | None, gguf: Place | None) -> Places:
        """Put the layer's prefix on each name."""
        prefixes = f"model.layers.{self.layer}.", f"blk.{self.layer}."
        own_prefix, gguf_prefix = ("model.", "") if self.layer is None else prefixes
        return Places(
            (replace(own, name=own_prefix + own.name),) if own else (),
            (replace(gguf, name=gguf_prefix + gguf.name),) if gguf else (),
        )

    def vector(
        self, name: str, gguf_name: str, size: int, conversion: Conversion = "none"
    ) -> Vector:
        """The conversion is for safetensors. GGUF files have had it done."""
        places = self.places(Place(name, (size,), None, conversion), Place(gguf_name, (size,)))
        return Vector(size, places)

    def norm(self, name: str, gguf_name: str, size: int = 0, rows: Rows | None = None) -> Vector:
        size = size or self.config.hidden_size
        own = Place(f"{name}.weight", (size,), rows, "plus one" if self.norms_lack_one else "none")
        return Vector(size, self.places(own, Place(f"{gguf_name}.weight", (size,), rows)))

    def matrix(
        self,
        name: str,
        gguf_name: str,
        outputs: int,
        inputs: int = 0,
        has_bias: bool = False,
        rows: Rows | None = None,
    ) -> Matrix:
        """`outputs` counts the stored rows, of which `rows` may pick some."""
        inputs = inputs or self.config.hidden_size
        gguf_rows = None if self.gguf_pairs_rows else rows

        def places(suffix: str, *shape: int) -> Places:
            own = Place(f"{name}.{suffix}", shape, rows)
            return self.places(own, Place(f"{gguf_name}.{suffix}", shape, gguf_rows))

        picked = rows.count * rows.size if rows else outputs
        bias = Vector(picked, places("bias", outputs)) if has_bias else None
        return Matrix(picked, inputs, places("weight", outputs, inputs), bias)

    def attention(
        self,
        heads: Heads,
        rope: Rope | None,
        window: int | None,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
    ) -> SelfAttention:
        num_heads, num_kv_heads, size = heads
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise unsupported("a num_key_value_heads that does not divide num_attention_heads")

        def rows(count: int) -> Rows:
            # Also without RoPE, since the order of a key's elements is that of stored chunks.
            return Rows(size, count, size, rotated=2 * len(rope.frequencies) if rope else size)

        def project(letter: str, count: int, rows: Rows | None) -> Matrix:
            names = f"self_attn.{letter}_proj", f"attn_{letter}"
            return self.matrix(*names, count * size, has_bias=qkv_bias, rows=rows)

        def head_norm(letter: str) -> Vector | None:
            names = f"self_attn.{letter}_norm", f"attn_{letter}_norm"
            return self.norm(*names, size, rows(1)) if qk_norm else None

        hidden = self.config.hidden_size
        return SelfAttention(
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=size,
            scale=size**-0.5,
            rope=rope,
            window=window,
            norm=self.norm("input_layernorm", "attn_norm"),
            query=project("q", num_heads, rows(num_heads)),
            key=project("k", num_kv_heads, rows(num_kv_heads)),
            value=project("v", num_kv_heads, None),
            output=self.matrix(
                "self_attn.o_proj", "attn_output", hidden, num_heads * size, output_bias
            ),
            query_norm=head_norm("q"),
            key_norm=head_norm("k"),
        )

    def mlp(
        self, norm: Vector, size: int, has_bias: bool = False, name: str = "mlp", suffix: str = ""
    ) -> Mlp:
        def project(role: str, outputs: int, inputs: int) -> Matrix:
            names = f"{name}.{role}_proj", f"ffn_{role}{suffix}"
            return self.matrix(*names, outputs, inputs, has_bias)

        hidden = self.config.hidden_size
        return Mlp(
            activation=self._activation(),
            norm=norm,
            gate=project("gate", size, hidden),
            up=project("up", size, hidden),
            down=project("down", hidden, size),
        )

    def experts(
        self,
        norm: Vector,
        count: int,
        num_active: int,
        size: int,
        name: str = "mlp.experts",
        router_name: str = "mlp.gate",
    ) -> Experts:
        """They are stored one by one or stacked, and gate and up may be one tensor."""
        if not 0 < num_active <= count:
            raise unsupported(f"a choice of {num_active} experts among {count}")
        hidden = self.config.hidden_size

        def stack(role: str, outputs: int, inputs: int) -> Matrix:
            each = Place(f"{name}.{{expert}}.{role}_proj.weight", (outputs, inputs))
            shape = count, outputs, inputs
            places = self.places(each, Place(f"ffn_{role}_exps.weight", shape))
            if role == "down":
                places |= self.places(Place(f"{name}.down_proj", shape), None)
            else:
                half, shape = Rows(size, start=size * (role == "up")), (count, 2 * size, hidden)
                own = Place(f"{name}.gate_up_proj", shape, half)
                places |= self.places(own, Place("ffn_gate_up_exps.weight", shape, half))
            return Matrix(outputs, inputs, places, count=count)

        return Experts(
            activation=self._activation(),
            num_active=num_active,
            normalises=True,
            norm=norm,
            router=replace(self.matrix(router_name, "ffn_gate_inp", count), is_exact=True),
            gate=stack("gate", size, hidden),
            up=stack("up", size, hidden),
            down=stack("down", hidden, size),
        )

    def model(self, layers: list[Layer], **more: Any) -> Architecture:
        config = self.config
        embedding = self.matrix("embed_tokens", "token_embd", config.vocab_size)
        shape = config.vocab_size, config.hidden_size
        head = Places((Place("lm_head.weight", shape),), (Place("output.weight", shape),))
        if config.tie_word_embeddings:  # As in transformers, a stored head wins even so.
            head |= embedding.places
        return Architecture(
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_context=max_context(config),
            norm_eps=config.rms_norm_eps,
            embedding=embedding,
            layers=tuple(layers),
            norm=self.norm("norm", "output_norm"),
            head=replace(embedding, places=head),
            **more,
        )

    def _activation(self) -> Activation:
        name = getattr(self.config, "hidden_activation", None) or self.config.hidden_act
        if name not in _ACTIVATIONS:
            raise unsupported(f"the activation {name!r}")
        return _ACTIVATIONS[name]


def read_heads(config: Config) -> Heads:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Heads(config.num_attention_heads, config.num_key_value_heads, size)


def read_window(config: Config, layer_type: str) -> int | None:
    if layer_type not in ("full_attention", "sliding_attention"):
        raise unsupported(f"the layer type {layer_type!r}")
    return config.sliding_window if layer_type == "sliding_attention" else None


def name_layer_types(are_other: list[bool], other: str = "sliding_attention") -> list[str]:
    return [other if is_other else "full_attention" for is_other in are_other]
