"""gpu.yaml, with a small model on a CPU, serves through `serve run FILE`."""

import pytest
import yaml
from huggingface_hub.constants import HF_HOME

from benchmarks.server import SERVE, cached_tokens, free_port, run_server, wait_until
from deployments.startup.private_ray import ENVIRONMENT
from tests.resources import MODEL, ROOT

SMALL = {
    "model": MODEL,
    "device": "cpu",
    "dtype": "float32",
    "replicas": 1,
    "threads": 1,
    "kv_cache_tokens": 2048,
    "max_context": 1024,
    "ram_cache": "64MiB",
    "disk_cache": "64MiB",
}


def private_environment(home):
    """Do for the Ray that `serve run FILE` starts what `private_ray` does for its own."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return ENVIRONMENT | {
        "RAY_ADDRESS": "local",  # Never join a Ray that is already running.
        "RAY_SERVE_USE_GRPC_BY_DEFAULT": "0",  # That is the file's job.
        "HOME": str(home),
        "XDG_CACHE_HOME": str(home / "cache"),
        "HF_HOME": HF_HOME,
    }


@pytest.mark.vllm
@pytest.mark.thorough
def test_a_small_copy_of_the_gpu_file_serves_a_chat_and_fills_its_tiers(tmp_path):
    config = yaml.safe_load((ROOT / "deployments/gpu.yaml").read_text())
    config["applications"][0]["args"] |= SMALL | {"port": (port := free_port())}
    file = tmp_path / "small.yaml"
    file.write_text(yaml.safe_dump(config))
    with run_server([SERVE, "run", file], port, private_environment(tmp_path)) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.openai.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=12, temperature=0
        )
        assert "Paris" in reply.choices[0].message.content
        assert any(sample.name.startswith("vllm:") for sample in server.samples())

        prompt = list(range(1000, 1300))  # One chunk, and 18 whole blocks.
        assert [cached_tokens(server.complete(prompt)) for _ in range(2)] == [0, 288]
        assert wait_until(lambda: list((tmp_path / "cache/warmslot").rglob("*.wskv")))
        ours = [process for process in server.processes() if "ServeReplica" in process.name()]
        assert {process.environ()["RAY_SERVE_USE_GRPC_BY_DEFAULT"] for process in ours} == {"1"}


@pytest.mark.thorough
def test_serves_own_scaling_is_honoured_from_zero_replicas_and_back_to_zero(tmp_path):
    config = yaml.safe_load((ROOT / "deployments/gpu.yaml").read_text())
    delays = {"downscale_delay_s": 3, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    scaling = {"min_replicas": 0, "max_replicas": 1, **delays}
    [application] = config["applications"]
    application["args"] = SMALL | {"engine": "torch", "replicas": 2}
    application["deployments"] = [{"name": "Replica", "autoscaling_config": scaling}]
    del config["proxy_location"]  # This one runs behind Serve's proxy.
    config["http_options"] = {"host": "127.0.0.1", "port": (port := free_port())}
    (file := tmp_path / "zero.yaml").write_text(yaml.safe_dump(config))
    with run_server([SERVE, "run", file], port, private_environment(tmp_path)) as server:
        assert (server.replicas(), server.metric("replicas", state="wanted")) == ([], 0)
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1024
        assert server.complete("Hello", 4).json()["usage"]["completion_tokens"] == 4
        wait_until(lambda: server.metric("replicas", state="ready") == 0, 120)  # Scrapes and all.
        assert server.http.get("/health").status_code == 200
