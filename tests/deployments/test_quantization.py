"""How a GGUF file and the setting `quantization` meet the other settings."""

import pytest

from deployments import app
from deployments.app import resolve
from deployments.config import Settings, StartupError, parse_settings
from deployments.engines.loading import load_model
from deployments.engines.vllm_engine import start as vllm_start
from deployments.startup.banner import banner, describe_model
from deployments.startup.model_files import fetch_model
from tests.tiny_gguf import FOR_BLOCKS, write_gguf
from tests.tiny_models import build_tiny_model


@pytest.fixture
def models(tmp_path, monkeypatch, model_dir):
    """Settings by name, on a machine with a GPU and vLLM."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(vllm_start, "is_installed", lambda: True)
    monkeypatch.setattr(app, "count_gpus", lambda: 1)
    build_tiny_model(tmp_path, **FOR_BLOCKS)
    path = write_gguf(
        tmp_path / "m.gguf", tmp_path, lambda name: "Q4_0" if "blk" in name else "F16"
    )
    return {
        "plain": {"model": str(model_dir)},
        "quantised": {"model": str(model_dir), "quantization": "Q4_0"},
        "gguf": {"model": str(path)},
    }


def test_only_the_two_formats_are_taken():
    with pytest.raises(StartupError, match="quantization='q4_k_m': Input should be 'q8_0' or"):
        parse_settings(Settings, {"quantization": "Q4_K_M"})


@pytest.mark.parametrize("name", ["quantised", "gguf"])
def test_auto_takes_torch_and_vllm_says_what_would_work(models, name):
    assert resolve(Settings(**models[name]))[0].engine == "torch"
    with pytest.raises(StartupError, match="engine=torch"):
        resolve(Settings(**models[name], engine="vllm"))


def test_a_gguf_file_is_not_quantised_again(models):
    with pytest.raises(StartupError, match="quantization=q8_0 is for safetensors"):
        resolve(Settings(**models["gguf"], quantization="q8_0"))


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("plain", {}, 1),
        ("plain", {"engine": "torch"}, 0),
        ("plain", {"device": "cpu"}, 0),
        ("gguf", {}, 0),
    ],
)
def test_a_gpu_without_vllm_is_told_how_to_get_it(
    models, monkeypatch, capsys, name, settings, count
):
    monkeypatch.setattr(vllm_start, "is_installed", lambda: False)
    resolve(Settings(**models[name], **settings))
    assert capsys.readouterr().err.count("pip install '.[vllm]'") == count


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("plain", []),
        ("quantised", ["  weights     Q4_0, quantised while loading"]),
        ("gguf", ["  weights     Q4_0, F16, from GGUF"]),
    ],
)
def test_the_banner_names_the_format(models, name, lines):
    settings = Settings(**models[name])
    facts = describe_model(settings, fetch_model(settings, weights=False), [], {})
    text = banner([settings], [facts], "::1", 80)
    assert [line for line in text.splitlines() if line.startswith("  weights")] == lines


def test_each_quantization_has_its_own_fingerprint_even_in_one_dtype(tmp_path):
    build_tiny_model(tmp_path, **FOR_BLOCKS)
    common = {"device": "cpu", "dtype": "float32", "threads": 1, "kv_cache_tokens": 256}
    models = [
        load_model(Settings(quantization=each, **common), tmp_path)
        for each in (None, "q8_0", "q4_0")
    ]
    assert len({model.chunk_spec.fingerprint for model in models}) == 3
