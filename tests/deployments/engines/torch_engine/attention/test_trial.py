import sys
from types import SimpleNamespace

import pytest
import torch

from deployments.engines.torch_engine.attention import trial
from deployments.engines.torch_engine.attention.plain import PlainAttention
from tests.deployments.engines.torch_engine.attention.steps import heads

ARCH, CPU, GPU = heads(4, 2, 16), torch.device("cpu"), torch.device("cuda", 0)
PAGED = "deployments.engines.torch_engine.attention.paged"


class Sound(PlainAttention):
    def __init__(self, arch, *_):
        super().__init__(arch)


class IgnoresWindows(Sound):
    def plan(self, batch, spans, kv, window):
        return super().plan(batch, spans, kv, None)


class TakesTreesForChains(Sound):
    def plan(self, batch, spans, kv, window):
        for placed in spans:
            placed.span.parents = range(len(placed.span.parents))
        return super().plan(batch, spans, kv, window)


class ReadsUnwrittenRows(Sound):
    def plan(self, batch, spans, kv, window):
        plan, nothing = super().plan(batch, spans, kv, window), 0 * kv.heads(0).sum()
        return SimpleNamespace(run=lambda *args: plan.run(*args) + nothing)


class DoesNotCompile(Sound):
    def plan(self, *_):
        raise RuntimeError("Failed to find C compiler")


@pytest.fixture
def choose(monkeypatch):
    """Choose as on a GPU, with a stand-in for the kernel whose trial runs on the CPU."""
    matches = trial.matches_torch
    monkeypatch.setattr(trial, "matches_torch", lambda *args: matches(*args[:3], CPU, *args[4:]))

    def choose(kernel, major=9):
        gpu = SimpleNamespace(major=major, multi_processor_count=100)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
        monkeypatch.setitem(sys.modules, PAGED, kernel and SimpleNamespace(PagedAttention=kernel))
        return type(trial.choose_attention(ARCH, torch.bfloat16, GPU))

    return choose


def test_a_sound_kernel_is_used_without_a_notice(choose, caplog):
    assert choose(Sound) is Sound
    assert not caplog.messages


@pytest.mark.parametrize(
    ("kernel", "major", "reason"),
    [
        (None, 9, "import"),
        (DoesNotCompile, 9, "C compiler"),
        (IgnoresWindows, 9, "wrong results"),
        (TakesTreesForChains, 9, "wrong results"),
        (ReadsUnwrittenRows, 9, "wrong results"),
        (Sound, 7, "compute capability"),
    ],
)
def test_plain_torch_stands_in_with_one_notice(choose, caplog, kernel, major, reason):
    assert choose(kernel, major) is PlainAttention
    [notice] = caplog.messages
    assert reason in notice


def test_a_cpu_needs_no_triton_and_gets_no_notice(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, PAGED, None)
    assert type(trial.choose_attention(ARCH, torch.float32, CPU)) is PlainAttention
    assert not caplog.messages


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_real_gpu_gets_the_kernel(dtype, caplog):
    chosen = trial.choose_attention(heads(32, 8, 128), dtype, GPU)
    assert type(chosen).__name__ == "PagedAttention", caplog.text
