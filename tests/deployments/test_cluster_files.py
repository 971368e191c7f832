"""The cluster files pass Ray's schema and our settings model, and agree with each other."""

import re
from pathlib import PurePosixPath

import pytest
import yaml
from ray._common.utils import import_attr
from ray.serve.schema import ServeDeploySchema

from deployments.app import build
from deployments.config import Settings, parse_settings
from tests.resources import ROOT

FOLDER = ROOT / "deployments"
RAY_SERVICE = yaml.safe_load((FOLDER / "kuberay/rayservice.yaml").read_text())["spec"]
DOCKERFILE = (FOLDER / "kuberay/Dockerfile").read_text()
CONFIGS = {
    "gpu.yaml": yaml.safe_load((FOLDER / "gpu.yaml").read_text()),
    "rayservice.yaml": yaml.safe_load(RAY_SERVICE["serveConfigV2"]),
}
[WORKERS] = RAY_SERVICE["rayClusterConfig"]["workerGroupSpecs"]
POD = WORKERS["template"]["spec"]
[CONTAINER] = POD["containers"]

GIB = 2**30
H100 = 80 * GIB
# Qwen3-8B in bfloat16. A token has a key and a value in 36 layers, for 8 heads of 128.
WEIGHTS = 8_190_000_000 * 2
TOKEN = 2 * 36 * 8 * 128 * 2
GROWTH = 1.9  # Tiers are written through, so one adds only what it has beyond the one above.


def settings_of(name):
    [application] = CONFIGS[name]["applications"]
    return parse_settings(Settings, application["args"])


def bytes_of(quantity):
    return int(quantity.removesuffix("Gi")) * GIB


def volume_at(path):
    [name] = [
        mount["name"]
        for mount in CONTAINER["volumeMounts"]
        if PurePosixPath(path).is_relative_to(mount["mountPath"])
    ]
    [volume] = [volume for volume in POD["volumes"] if volume["name"] == name]
    return volume


def tokens_on(card):
    """At most: vLLM may fill the card, but needs some of it for its own work."""
    return (card - WEIGHTS) // TOKEN


@pytest.mark.parametrize("name", CONFIGS)
def test_ray_accepts_the_config_and_finds_our_builder(name):
    config = ServeDeploySchema.model_validate(CONFIGS[name])
    [application] = config.applications
    assert import_attr(application.import_path) is build
    # Ray ignores some keys that it does not know, so a misspelt one would pass.
    assert CONFIGS[name].keys() <= ServeDeploySchema.model_fields.keys()
    assert CONFIGS[name]["applications"][0].keys() <= type(application).model_fields.keys()


@pytest.mark.parametrize("name", CONFIGS)
def test_the_arguments_ask_for_vllm_on_gpus_with_both_tiers(name):
    settings = settings_of(name)
    assert (settings.model, settings.engine, settings.device) == ("Qwen/Qwen3-8B", "vllm", "cuda")
    assert settings.ram_cache > 0 and settings.disk_cache > 0


def test_one_box_listens_on_loopback_only():
    config = ServeDeploySchema.model_validate(CONFIGS["gpu.yaml"])
    assert (config.proxy_location, config.applications[0].args["host"]) == ("Disabled", "127.0.0.1")


@pytest.mark.parametrize(
    ("name", "replicas_on_a_disk"),
    [("gpu.yaml", 8), ("rayservice.yaml", CONTAINER["resources"]["limits"]["nvidia.com/gpu"])],
)
def test_each_tier_holds_more_tokens_than_all_above_it_on_h100s(name, replicas_on_a_disk):
    settings = settings_of(name)
    in_ram, on_disk = settings.ram_cache // TOKEN, settings.disk_cache // TOKEN
    assert in_ram > GROWTH * tokens_on(H100)
    assert on_disk > GROWTH * in_ram * replicas_on_a_disk


def test_the_manuals_sizes_follow_from_the_model():
    row = r"\| (\d+) GiB \| ([\d,]+) \| `(\d+)GiB` \| ([\d,]+) \| `(\d+)GiB` \|"
    rows = re.findall(row, (ROOT / "docs/cluster.md").read_text())
    assert rows
    for cells in rows:
        card, on_gpu, ram, in_ram, disk = (int(cell.replace(",", "")) for cell in cells)
        assert on_gpu == round(tokens_on(card * GIB), -3)
        assert in_ram == round(ram * GIB // TOKEN, -3)
        assert in_ram > GROWTH * on_gpu and disk > GROWTH * ram


@pytest.mark.parametrize("name", CONFIGS)
def test_vllm_is_left_to_size_its_batches_and_blocks(name):
    [application] = CONFIGS[name]["applications"]
    assert not application["args"].keys() & {"max_running", "max_batch_tokens", "block_size"}


def test_the_worker_pods_have_room_for_the_replicas_and_their_tiers():
    settings = settings_of("rayservice.yaml")
    requests, limits = CONTAINER["resources"]["requests"], CONTAINER["resources"]["limits"]
    assert WORKERS["replicas"] * limits["nvidia.com/gpu"] == settings.replicas
    assert requests["memory"] == limits["memory"]  # Pinned memory cannot be given back.
    # Ray kills a worker when 95% is in use. vLLM and Ray are allowed 32 GiB.
    assert 0.95 * bytes_of(limits["memory"]) > settings.ram_cache + 32 * GIB
    volume = bytes_of(volume_at(settings.disk_cache_dir)["emptyDir"]["sizeLimit"])
    assert settings.disk_cache < volume < bytes_of(requests["ephemeral-storage"])


@pytest.mark.parametrize(
    "variable",
    [
        "HF_HOME",
        "VLLM_CACHE_ROOT",
        "TRITON_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "FLASHINFER_WORKSPACE_BASE",
    ],
)
def test_weights_and_compiled_kernels_outlive_a_worker_pod(variable):
    environment = {each["name"]: each["value"] for each in CONTAINER["env"]}
    assert volume_at(environment[variable]).keys() & {"hostPath", "persistentVolumeClaim"}


def test_the_image_has_the_versions_that_the_tests_use():
    ray_pin = f"ray=={RAY_SERVICE['rayClusterConfig']['rayVersion']}"
    assert ray_pin in DOCKERFILE
    assert ray_pin in (ROOT / "constraints.txt").read_text().split()
    vllm_version = DOCKERFILE.partition("FROM vllm/vllm-openai:v")[2].split()[0]
    assert f"vllm=={vllm_version}" in (ROOT / "Makefile").read_text().split()
