"""One local server, from its banner to the loss of its raylet; and one that never gets that far."""

import os
import re
import subprocess
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

from benchmarks.server import free_port, local_command, serve_run, wait_until
from deployments.startup.ray_home import is_alive
from tests.dialects import RESPONSES, says
from tests.resources import ROOT

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / ".ray").mkdir()
    for name in ("auth_token", "config.json"):
        os.mkfifo(home / ".ray" / name)  # Whoever opens it hangs, and then the start fails.
    return home


@pytest.fixture(scope="module")
def server(home):
    sizes = {"kv_cache_tokens": 2048, "max_context": 1024, "ram_cache": "128MiB"}
    environment = {"HOME": str(home), "HF_HOME": HF_HOME, "PYTHONUSERBASE": ""}
    with serve_run(environment, replicas=1, ingresses=2, dtype="float32", **sizes) as server:
        wait_until(lambda: "curl" in server.log)
        server.wait_for_ingresses(2)
        yield server


def messages(log):
    return [line for line in log.splitlines() if line.startswith("warmslot: ")]


def test_a_start_prints_the_banner_and_nothing_of_rays(server):
    expected = [
        r".* Running import path: .*",  # `serve run` prints this before it calls us.
        r"Starting \S+ on the torch engine \.\.\.",
        r"warmslot is ready at \S+ with engine=torch device=\w+ replicas=1\.",
        r" +context +1,024 tokens",
        r" +dtype +float32",
        r" +KV cache +2,048 tokens for each replica",
        r" +RAM tier +[\d.]+ MiB for each replica",
        r" +disk tier +off",
        r" +tool calls +<tool_call>.*knows no tools.*",
        r" +reasoning +none",
        r"Try:",
        r" +curl .*",
    ]
    assert re.fullmatch(r"\n+".join(expected), server.log.strip()), server.log


def test_our_processes_have_the_real_home_and_all_have_the_users_packages(server, home):
    environments = {
        p: p.environ() for p in server.processes() if "watchdog" not in str(p.cmdline())
    }
    assert {e["PYTHONUSERBASE"] for e in environments.values()} == {str(home / ".local")}
    homes = [e["HOME"] for p, e in environments.items() if "ServeReplica" in p.name()]
    assert homes == [str(home)] * 3
    assert [path.is_fifo() for path in (home / ".ray").iterdir()] == [True, True]
    [prober] = [e for p, e in environments.items() if "dashboard/dashboard.py" in str(p.cmdline())]
    assert Path(prober["HOME"], "ray_bootstrap_config.yaml").exists()


def test_the_log_of_two_ingresses_has_every_request_and_no_colour(server):
    def logged():
        return re.findall(r'pid=(\d+)\) .*"id": "r(\d+)"', server.log)

    def both_have_logged():
        body, name = {"prompt": [5], "max_tokens": 1}, f"r{len(sent)}"
        server.http.post("/v1/completions", json=body, headers={"x-request-id": name})
        sent.append(len(sent))
        return len(sent) >= 20 and len({pid for pid, _ in logged()}) == 2

    sent = []
    wait_until(both_have_logged)
    wait_until(lambda: sorted(int(number) for _, number in logged()) == sent)
    assert "\x1b" not in server.log


def test_a_stored_response_is_found_at_both_ingresses(server):
    def ingress_of(**fields):
        body, name = says(RESPONSES, "Hi", max_output_tokens=1, **fields), f"s{next(numbers)}"
        reply = server.http.post(RESPONSES, json=body, headers={"x-request-id": name}).json()
        [pid] = wait_until(lambda: re.findall(rf'pid=(\d+)\) .*"id": "{name}"', server.log))
        return pid, reply

    numbers = count()
    writer, stored = ingress_of()
    while (asked := ingress_of(previous_response_id=stored["id"]))[0] == writer:
        pass
    assert asked[1]["usage"]["input_tokens"] > stored["usage"]["total_tokens"]
    path = f"{RESPONSES}/{stored['id']}"
    assert [server.http.get(path).json() for _ in range(12)] == [stored] * 12
    assert {server.http.get(f"{path}?cache_salt=s").status_code for _ in range(12)} == {404}
    assert server.http.delete(path).status_code == 200
    assert {server.http.get(path).status_code for _ in range(12)} == {404}


def test_without_its_raylet_the_server_exits_and_leaves_nothing(server):
    """This ends the server."""
    processes = server.processes()
    [raylet] = [process for process in processes if process.name() == "raylet"]
    [replica] = [process for process in processes if ":Replica" in process.name()]
    token = Path(raylet.environ()["RAY_AUTH_TOKEN_PATH"])
    replica.suspend()  # It cannot notice for itself.
    raylet.kill()
    assert server.process.wait(60) == 1
    assert messages(server.log) == ["warmslot: the server exits because Ray's raylet has died"]
    wait_until(lambda: not any(map(is_alive, processes)))
    assert not token.parent.exists()


def test_a_start_that_loses_its_gcs_ends_too():
    command = local_command(port=free_port(), replicas=1)
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:

        def children():
            with suppress(psutil.NoSuchProcess):
                found = {p: p.name() for p in psutil.Process(process.pid).children(recursive=True)}
                return found if "raylet" in found.values() else None

        try:
            started = wait_until(children, 300)
            next(child for child, name in started.items() if name == "gcs_server").kill()
            _, log = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode != 0
    assert messages(log) == ["warmslot: the server exits because Ray's GCS has died"]
    wait_until(lambda: not any(map(is_alive, started)))
