"""The structs of c/kernels.h, which says what their fields mean."""

from ctypes import POINTER, Structure, c_bool, c_float, c_int, c_int64, c_void_p
from typing import Any


def _fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int, "inputs outputs is_bfloat16")


class Layer(Structure):
    _fields_ = (
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
        *_fields(Matrix, "qkv output gate_up down"),
    )


class Model(Structure):
    _fields_ = (
        *_fields(c_int, "num_layers num_heads num_kv_heads head_size hidden_size"),
        ("norm_eps", c_float),
        ("layers", POINTER(Layer)),
        ("norm", c_void_p),
        ("head", Matrix),
        ("rotates", POINTER(c_bool)),
    )


class Plan(Structure):
    _fields_ = (
        *_fields(c_void_p, "jobs queries parts bounds"),
        *_fields(c_int, "num_jobs num_outputs"),
    )


class Step(Structure):
    _fields_ = (
        *_fields(c_int, "num_tokens block_size threads"),
        ("rows_per_layer", c_int64),
        *_fields(c_void_p, "kv blocks rows kept"),
        ("plans", POINTER(Plan)),
        *_fields(c_void_p, "freqs_cis hidden normed heads attended gated partials"),
    )
