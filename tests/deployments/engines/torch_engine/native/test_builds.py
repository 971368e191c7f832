from functools import cache
from types import SimpleNamespace

import pytest
import torch

from deployments.engines.torch_engine.native import builds
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.llama import NativeModel
from deployments.engines.torch_engine.runner import ModelRunner
from tests.deployments.engines.torch_engine.model.test_llama import assert_matches_transformers
from tests.resources import unavailable
from tests.tiny_models import build_tiny_model

AVX2 = dict.fromkeys(builds.BUILDS["avx2"], True)


@pytest.fixture(autouse=True)
def fresh_avx2_process(monkeypatch, needs_avx2):
    if "not built" in str(builds.load("avx2")):
        unavailable("the kernels were not built")
    for name in ("load", "_notify"):
        monkeypatch.setattr(builds, name, cache(getattr(builds, name).__wrapped__))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: AVX2)


def is_native(runner):
    return isinstance(runner._model, NativeModel)


def miscompiled(path):
    library = Library(path)
    library.forward = lambda model, step: None
    return library


def test_auto_keeps_the_dtype_of_a_real_checkpoint(model_dir, caplog):
    runner = ModelRunner(model_dir, "cpu")
    assert is_native(runner)
    assert (runner.dtype, runner.kv_dtype) == ("bfloat16", torch.float16)
    assert not caplog.records


@pytest.mark.parametrize(
    ("target", "name", "fault", "notice"),
    [
        (builds, "find_spec", lambda _: None, "install a C compiler"),
        (builds, "find_spec", lambda _: SimpleNamespace(origin=__file__), "cannot be loaded"),
        (builds, "Library", miscompiled, "failed their trial"),
        (torch.cpu, "get_capabilities", dict, "lacks AVX2"),
    ],
)
def test_torch_stands_in_with_one_notice(
    tmp_path, monkeypatch, caplog, target, name, fault, notice
):
    monkeypatch.setattr(target, name, fault)
    build_tiny_model(tmp_path)
    for _ in range(2):
        runner = ModelRunner(tmp_path, "cpu")
    assert not is_native(runner)
    assert caplog.text.count(notice) == 1
    assert_matches_transformers(tmp_path, runner, 0.05)


def test_torch_runs_a_model_of_odd_sizes(tmp_path, caplog):
    runner = ModelRunner(build_tiny_model(tmp_path, intermediate_size=77), "cpu")
    assert "do not fit" in caplog.text
    assert_matches_transformers(tmp_path, runner, 0.05)


def test_float32_and_matrix_tiles_stay_on_torch(tmp_path, monkeypatch, caplog):
    build_tiny_model(tmp_path)
    assert not is_native(ModelRunner(tmp_path, "cpu", "float32"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: AVX2 | {"amx_bf16": True})
    assert not is_native(ModelRunner(tmp_path, "cpu", "auto"))
    assert is_native(ModelRunner(tmp_path, "cpu", "float16"))
    assert "plain torch" not in caplog.text
