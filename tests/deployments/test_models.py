"""`config`, `models`, and how several models divide a machine."""

import gzip

import pytest

from deployments import app, local
from deployments.config import LocalSettings, Settings, StartupError, parse_settings
from deployments.engines import sizing
from deployments.startup import demands
from deployments.startup.model_list import split_models, with_config
from tests.resources import ROOT

CONFIG = "slots: 7\nmodels:\n  - model: org/a\n    slots: 9\n  - org/b\n"


def split(config=None, **args):
    args["config"] = config and str(config)
    return split_models(parse_settings(LocalSettings, with_config(args)))


@pytest.mark.parametrize(
    "saved",
    [
        CONFIG.encode(),
        CONFIG.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        gzip.compress(CONFIG.encode("utf-16")),
    ],
    ids=["plain", "windows", "packed"],
)
def test_a_models_own_settings_beat_the_command_line_which_beats_the_file(tmp_path, saved):
    (file := tmp_path / "config.yaml").write_bytes(saved)
    assert [each.slots for each in split(config=file)] == [9, 7]
    models = split(config=file, slots="3")
    assert [(each.model, each.slots) for each in models] == [("org/a", 9), ("org/b", 3)]
    assert "max_running" not in models[0].model_fields_set  # vLLM keeps its own default.


def test_a_clusters_serve_file_is_a_config_too():
    assert split(config=ROOT / "deployments/gpu.yaml")[0].model == "Qwen/Qwen3-8B"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("slots: [", "line 1: not valid YAML"),
        ("models:\n\t- a", "line 2: not valid YAML: use spaces in place of tabs"),
        ("", "is empty"),
        ("# slots: 1\n", "is empty"),
        ("[]", "must hold settings"),
        ("- slots", "must hold settings"),
        ("slots: 1\nslots: 2", "line 2: this name is also on line 1"),
        ("applications: []", "exactly one application"),
        ("models: {a: b}", "must be a list"),
        ("models: [{model: a, slot: 1}]", r"models\[0\]: unknown setting 'slot'"),
        ("models: [a, {model: b, port: 1}]", r"models\[1\]: port is for the whole server"),
        ("models: [a, a]", "'a' names two"),
        ("models: [a, b]\nmodel_aliases: '*'", r"'\*' names two"),
        ("model: a\nlora_adapters: {a: folder}", "'a' names two"),
        ("lora_adapters: folder", "as name=folder"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        split(config=tmp_path / "config.yaml")


@pytest.mark.parametrize("typed", ["a=x, b=y", '{"a": "x", "b": "y"}', ["a=x", "b=y"]])
def test_adapters_can_be_typed_on_a_command_line(typed):
    assert split(lora_adapters=typed)[0].lora_adapters == {"a": "x", "b": "y"}


def test_each_model_has_folders_of_its_own_unless_it_names_one():
    models = ["org/a", "org.a", "b", {"model": "c", "disk_cache_dir": "/old"}]
    found = split(models=models, disk_cache_dir="/kv", record_trace="/traces")
    folders = [each.disk_cache_dir for each in found]
    assert len(set(folders)) == 4 and folders[2:] == ["/kv/b", "/old"]
    assert found[2].record_trace == "/traces/b"


@pytest.fixture
def machine(monkeypatch, model_dir):
    """Return a function from a machine's GPUs, and each model's settings, to the whole settings."""

    def settings(gpus, *models, kind=Settings):
        for module in app, local:
            monkeypatch.setattr(module, "count_gpus", lambda: gpus)
        named = [each | {"served_model_name": f"m{n}"} for n, each in enumerate(models)]
        return kind(model=str(model_dir), engine="torch", models=named)

    for module in app, sizing, demands:
        monkeypatch.setattr(module, "count_cores", lambda: 16)
    for module in sizing, demands:
        monkeypatch.setattr(module, "free_memory", lambda: 12 * 2**30)
    monkeypatch.setattr(app, "_check", lambda settings: settings)  # It takes a second.
    return settings


def test_models_divide_the_gpus_that_others_leave(machine):
    ingress = app.bind(app.resolve(machine(8, {"replicas": 2}, {}, {}, {"device": "cpu"})))
    pools = [each._bound_deployment for each in ingress._bound_deployment.init_args[1:]]
    found = [(each.name, each.num_replicas, each.ray_actor_options["num_gpus"]) for each in pools]
    assert found == [
        (f"Replica-m{n}", *own) for n, own in enumerate([(2, 1), (3, 1), (3, 1), (2, 0)])
    ]
    assert ingress._bound_deployment.num_replicas == 4


def test_models_divide_the_cores_and_the_memory_that_others_leave(machine):
    models = app.resolve(machine(0, {"threads": 2}, {"replicas": 1}, {"max_replicas": 5}))
    assert list(map(sizing.count_threads, models)) == [2, 2, 2]
    assert set(map(sizing.cpu_kv_bytes, models)) == {2**29}


@pytest.mark.parametrize(
    ("gpus", "own", "message"),
    [
        (2, {"replicas": 2}, r"need 4 GPUs \(2 for m0 \+ 2 for m1\), and there are 2"),
        (0, {"threads": 5}, r"need 20 cores \(10 for m0 \+ 10 for m1\), and there are 16"),
        (0, {"ram_cache": "4GiB"}, r"need 16 GiB of free memory \(8 for m0"),
        (0, {"kv_cache_tokens": 100_000}, r"need 13.1 GiB of free memory"),
    ],
)
def test_a_start_that_needs_too_much_fails_with_the_sum(machine, gpus, own, message):
    with pytest.raises(StartupError, match=message):
        local._prepare(machine(gpus, own, own, kind=LocalSettings))
