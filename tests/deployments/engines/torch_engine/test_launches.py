"""What a step asks of a GPU, counted on meta tensors."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deployments.engines.scheduling.step import Span, Step
from deployments.engines.torch_engine import runner as runner_module
from deployments.engines.torch_engine.attention.plain import PlainAttention
from deployments.engines.torch_engine.model import model as torch_model
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.engines.torch_engine.sampling.processors import built_in
from deployments.protocol import Request, Sampling
from tests.tiny_models import build_tiny_model

triton = pytest.importorskip("triton")

from deployments.engines.torch_engine.attention.paged import PagedAttention  # noqa: E402

aten = torch.ops.aten
READ_BY_THE_HOST = {aten.item, aten._local_scalar_dense, aten.nonzero, aten.masked_select}
PENALISED = Sampling(
    1.0, logit_bias={5: 1}, min_tokens=3, repetition_penalty=1.1, presence_penalty=0.5
)


def on_device(*values):
    return [value.is_meta for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Operations(TorchDispatchMode):
    """Counts launches, and notes each operation at which CUDA would make the host wait."""

    def __init__(self):
        super().__init__()
        self.launches, self.waits = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket in READ_BY_THE_HOST and args[0].is_meta:
            self.waits.append(func)
            return 0
        if func is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            result = torch.zeros(args[0].shape, dtype=args[0].dtype)
        elif (result := self._decompose(func, args, kwargs)) is not NotImplemented:
            return result
        else:
            result = func(*args, **kwargs)
        places = on_device(args, result)
        if any(places) and not func.is_view:
            self.launches[str(func)] += 1
            # torch skips a copy of nothing, and so does not wait for it.
            if not all(places) and not kwargs.get("non_blocking") and args[0].numel():
                self.waits.append(func)
        return result

    def _decompose(self, func, args, kwargs):
        with self:  # Inference mode hands over `to` and the like whole.
            return func.decompose(*args, **kwargs)


class ListCopies(TorchFunctionMode):
    """torch copies a list to the device below the dispatcher, and waits for that too."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__ in ("tensor", "as_tensor", "new_tensor") and result.is_meta:
            self.waits.append(func)
        if func.__name__ in ("__getitem__", "__setitem__") and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else [args[1]]
            self.waits += [func for each in index if isinstance(each, list)]
        return result


@pytest.fixture
def watch(monkeypatch):
    def watch(function, *args):
        seen = Operations()
        launch = lambda kernel, *_, **__: seen.launches.update([kernel.__name__])  # noqa: E731
        monkeypatch.setattr(triton.JITFunction, "run", launch)
        with seen, ListCopies(seen.waits):
            results = function(*args)
        assert not any(result.error for result in results or ())
        return seen

    return watch


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    return build_tiny_model(tmp_path_factory.mktemp("tiny"), "qwen3", head_dim=16, **window)


@pytest.fixture
def load(monkeypatch, tiny):
    def load(is_paged=True):
        def choose(arch, dtype, device, has_sinks):
            return PagedAttention(arch, dtype, 100) if is_paged else PlainAttention(arch)

        monkeypatch.setattr(runner_module, "resolve_device", torch.device)
        monkeypatch.setattr(torch_model, "choose_attention", choose)
        runner = ModelRunner(tiny, "meta", "bfloat16")
        runner.allocate(256, 16)
        return runner

    return load


def step(copies, samplings=None):
    """Return so many copies of each kind of span, with each kind of sampling."""
    samplings = samplings or [Sampling(), Sampling(0.7, 0.8, top_k=20), Sampling(1, 0.9, min_p=0.1)]
    spans, blocks = [], list(range(256))
    for copy in range(copies):
        for sampling in samplings:
            request = Request("", [1], [], 9999, sampling, frozenset({2}), logprobs=copy % 3)
            spans += [
                Span(request, [1], 3000 // (copy + 1), blocks, True),
                Span(request, [1], 70 + copy, blocks, True, drafts=[4, 5, 6], parents=[0, 0, 2]),
                Span(request, [1] * (9 + copy), 0, blocks, True),
                Span(request, [1] * 20, 33, blocks, False),
            ]
    return Step(spans)


def test_launches_do_not_grow_with_the_batch(load, watch):
    runner = load()
    small, large = (watch(runner.run, step(copies)).launches for copies in (1, 20))
    assert small == large
    assert small["attend"] == runner.architecture.num_layers


@pytest.mark.parametrize("is_paged", [True, False], ids=["triton", "fallback"])
def test_a_step_waits_for_the_device_once(load, watch, is_paged):
    runner = load(is_paged)
    assert len(watch(runner.run, step(2)).waits) == 1
    for logprobs in (None, 0):
        span = Span(Request("", [], [], 9, logprobs=logprobs), [1], 5, [0], True)
        assert len(watch(runner.run, Step([span])).waits) == 1
    assert not watch(runner.kv.move, [3, 4], [1, 2]).waits


def test_the_built_in_processors_add_no_wait(load, watch):
    runner, penalised = load(), step(1, [PENALISED])
    runner.processors[""] = built_in(penalised.spans[0].request)
    assert len(watch(runner.run, penalised).waits) == 1


@pytest.mark.gpu
def test_a_real_step_waits_for_the_device_once(tiny, recwarn):
    runner = ModelRunner(tiny, "cuda")
    runner.allocate(256, 16)
    runner.run(step(2))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        runner.run(step(3))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in recwarn) == 1
