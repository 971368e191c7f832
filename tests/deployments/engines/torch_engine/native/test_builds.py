import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from deployments.engines.torch_engine.native import builds
from deployments.engines.torch_engine.native.library import Library
from deployments.engines.torch_engine.native.model import NativeModel
from deployments.engines.torch_engine.native.packing import Packer
from deployments.engines.torch_engine.native.trial import matches_torch
from deployments.engines.torch_engine.runner import ModelRunner
from tests.deployments.engines.torch_engine.model.test_llama import assert_matches_transformers
from tests.deployments.engines.torch_engine.native.conftest import RUNNABLE
from tests.resources import unavailable
from tests.tiny_models import build_tiny_model

AVX2 = dict.fromkeys(builds.BUILDS["avx2"], True)


@pytest.fixture(autouse=True)
def fresh_avx2_process(monkeypatch, needs_kernels):
    if "avx2" not in RUNNABLE:
        pytest.skip("needs AVX2")
    if "not built" in str(builds.load("avx2", False)):
        unavailable("the kernels were not built")
    for name in ("load", "_notify"):
        monkeypatch.setattr(builds, name, cache(getattr(builds, name).__wrapped__))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: AVX2)


def is_native(runner):
    return isinstance(runner._model, NativeModel)


def miscompiled(path):
    library, limits = Library(path), {"MAX_HEAD_SIZE": 512, "MAX_CONV_WIDTH": 8, "JOB_LANES": 192}
    library.c = Mock(wraps=library.c, **limits, forward=lambda *_: None)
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


@pytest.mark.parametrize(
    ("features", "build", "for_16_bits"),
    [
        (AVX2 | {"avx_vnni": True}, "avx_vnni", True),
        (dict.fromkeys([*builds.BUILDS["avx512_bf16"], "amx_bf16"], True), "avx512_bf16", False),
        ({"neon": True, "dot": True}, "neon", False),
        ({"neon": True}, None, False),
    ],
)
def test_quantised_weights_take_the_kernels_even_where_16_bits_do_not(
    monkeypatch, features, build, for_16_bits
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(builds, "load", lambda name, _: Mock(build=name))
    quantised, plain = (
        builds.choose_library(None, torch.device("cpu"), "auto", each) for each in (True, False)
    )
    assert (quantised and quantised.build) == build
    assert bool(plain) == for_16_bits


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"])
def test_the_trial_covers_each_quantised_format(library, monkeypatch, format):
    interleave = Packer._interleave

    def spoil(packer, rows, kind):
        return interleave(packer, rows, kind) ^ (kind == library.formats[format])

    monkeypatch.setattr(Packer, "_interleave", spoil)
    assert matches_torch(library, is_quantised=False)
    assert not matches_torch(library, is_quantised=True)


def test_a_build_is_never_unloaded_under_its_threads(tmp_path, library):
    copy = Library(shutil.copy(library.path, tmp_path))
    copy.ffi.dlclose(copy.c)
    assert str(copy.path) in Path("/proc/self/maps").read_text()
