"""The cluster files pass Ray's schema and our settings model, and agree with each other."""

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


def settings_of(name):
    [application] = CONFIGS[name]["applications"]
    return parse_settings(Settings, application["args"])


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
    assert ServeDeploySchema.model_validate(CONFIGS["gpu.yaml"]).http_options.host == "127.0.0.1"


def test_the_worker_pods_have_room_for_the_replicas_and_their_tiers():
    settings = settings_of("rayservice.yaml")
    [group] = RAY_SERVICE["rayClusterConfig"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    [container], [volume] = pod["containers"], pod["volumes"]
    limits = container["resources"]["limits"]
    assert group["replicas"] * limits["nvidia.com/gpu"] == settings.replicas
    assert int(limits["memory"].removesuffix("Gi")) * 2**30 > settings.ram_cache
    assert int(volume["emptyDir"]["sizeLimit"].removesuffix("Gi")) * 2**30 > settings.disk_cache
    assert container["volumeMounts"] == [
        {"name": volume["name"], "mountPath": settings.disk_cache_dir}
    ]


def test_the_image_has_the_versions_that_the_tests_use():
    ray_pin = f"ray=={RAY_SERVICE['rayClusterConfig']['rayVersion']}"
    assert ray_pin in DOCKERFILE
    assert ray_pin in (ROOT / "constraints.txt").read_text().split()
    vllm_version = DOCKERFILE.partition("FROM vllm/vllm-openai:v")[2].split()[0]
    assert f"vllm=={vllm_version}" in (ROOT / "Makefile").read_text().split()
