"""Triton compiles the kernels for GPUs that are not there, from the arguments of real launches."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from tests.deployments.engines.torch_engine.attention.steps import (
    heads,
    make_batch,
    make_kv,
    make_queries,
)

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from deployments.engines.torch_engine.attention import kernels  # noqa: E402
from deployments.engines.torch_engine.attention.paged import PagedAttention  # noqa: E402

SHARED_BYTES = 99 * 1024  # for a program on sm_86 and sm_89; sm_80 and sm_90 have more
STEPS = [  # block size, window, spans
    (16, None, [(4000, 1)]),
    (1, 1, [(0, 1)]),
    (2, 16, [(0, 160), (7, 1, 0, 0)]),
    (256, 1001, [(start, 1) for start in range(900, 933)]),
]


@pytest.fixture
def compiled(monkeypatch, tmp_path, capability):
    """Turn launches into compilations, and collect each kernel's distinct binaries."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    binaries, run = defaultdict(set), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        binaries[kernel.__name__].add(run(kernel, *args, warmup=True, **kwargs))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    for kernel in (kernels.attend, kernels.merge):
        monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    return binaries


@pytest.mark.parametrize(
    ("capability", "arch", "dtype", "product"),
    [
        (80, heads(32, 8, 128), torch.bfloat16, "mma.sync"),
        (90, heads(32, 8, 128), torch.bfloat16, "wgmma"),
        (90, heads(16, 8, 256), torch.float16, "wgmma"),
        (80, heads(9, 3, 80), torch.float32, "fma.rn.f32"),
        (80, heads(8, 2, 512), torch.bfloat16, "mma.sync"),
    ],
    ids=["sm_80", "sm_90", "sm_90, long heads", "sm_80, float32", "sm_80, widest heads, sinks"],
)
def test_one_binary_of_each_kernel_serves_all_steps_and_fits(compiled, arch, dtype, product):
    attention = PagedAttention(arch, dtype, num_multiprocessors=108)
    sinks = torch.empty(arch.num_heads, device="meta") if arch.head_size == 512 else None
    for block_size, window, shapes in STEPS:
        kv = make_kv(arch, dtype, "meta", 300, block_size)
        batch = make_batch(kv, shapes)
        queries = make_queries(arch, len(batch.tokens), dtype, "meta")
        attention.plan(batch, batch.spans, kv, window).run(0, queries, sinks)
        attention.plan(batch, batch.outputs(), kv, window).run(
            0, queries[batch.kept.tolist()], sinks
        )
    [attend], [merge] = compiled["attend"], compiled["merge"]
    for binary in (attend, merge):
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_BYTES
    assert product in attend.asm["ptx"]
    assert "tf32" not in attend.asm["ptx"]
