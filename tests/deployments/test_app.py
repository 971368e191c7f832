import shutil

import pytest

from deployments import app
from deployments.app import resolve
from deployments.config import Settings, StartupError
from deployments.engines.vllm_engine import start as vllm_start


def test_a_model_is_checked_before_its_weights_are_fetched(model_dir, tmp_path):
    shutil.copytree(
        model_dir, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    [settings] = resolve(Settings(model=str(tmp_path), device="cpu"))
    assert (settings.device, settings.replicas) == ("cpu", 2)


@pytest.mark.parametrize(
    ("installed", "gpus", "engine"), [(True, 2, "vllm"), (True, 0, "torch"), (False, 2, "torch")]
)
def test_auto_takes_vllm_where_it_can(monkeypatch, model_dir, installed, gpus, engine):
    monkeypatch.setattr(vllm_start, "is_installed", lambda: installed)
    monkeypatch.setattr(app, "count_gpus", lambda: gpus)
    assert resolve(Settings(model=str(model_dir)))[0].engine == engine


def test_each_tensor_parallel_replica_reserves_all_its_gpus(monkeypatch, model_dir):
    monkeypatch.setattr(vllm_start, "is_installed", lambda: True)
    monkeypatch.setattr(app, "count_gpus", lambda: 8)
    ingress = app.build({"model": str(model_dir), "engine_args": '{"tensor-parallel-size": 2}'})
    replica = ingress._bound_deployment.init_args[1]._bound_deployment
    assert (replica.num_replicas, replica.ray_actor_options["num_gpus"]) == (4, 2)


@pytest.mark.parametrize(
    ("installed", "settings", "message"),
    [
        (False, {"engine": "vllm"}, r"pip install '\.\[vllm\]'"),
        (True, {"engine": "vllm", "engine_args": {"block_size": 32}}, "use the setting block_size"),
        (True, {"engine": "torch", "engine_args": {"seed": 1}}, "set engine=vllm"),
    ],
)
def test_an_engine_that_cannot_start_says_why(monkeypatch, model_dir, installed, settings, message):
    monkeypatch.setattr(vllm_start, "is_installed", lambda: installed)
    with pytest.raises(StartupError, match=message):
        resolve(Settings(model=str(model_dir), device="cuda", **settings))


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (0, {"replicas": 16}, 1),
        (2, {}, 1),
        (8, {}, 4),
        (8, {"ingresses": 1}, 1),
        (2, {"max_replicas": 9}, 5),
        (256, {}, 32),
        (256, {"port": 8000}, 16),
    ],
)
def test_the_number_of_ingresses_follows_the_gpus(monkeypatch, model_dir, gpus, settings, expected):
    monkeypatch.setattr(app, "count_gpus", lambda: gpus)
    monkeypatch.setattr(app, "count_cores", lambda: 32)
    ingress = app.build({"model": str(model_dir), "engine": "torch", **settings})
    assert ingress._bound_deployment.num_replicas == expected
