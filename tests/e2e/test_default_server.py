"""`serve run` with two replicas and default settings, from a wheel outside the checkout."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import httpx
import psutil
import pytest
import torch

from benchmarks.server import free_port, local_command, role, run_server, wait_until
from tests.e2e.dialogues import replay
from tests.e2e.wheel import install_wheel
from tests.resources import MODEL, ROOT


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("installed"), free_port()
    command = [install_wheel(folder), *local_command(port=port)]
    with run_server(command, port, cwd=folder) as server:
        server.folder = folder
        yield server


def test_agent_dialogues_use_both_replicas_and_are_mostly_cached(server):
    turns = [turn for dialogue in replay(server, 8, 5, max_tokens=8) for turn in dialogue]
    total = sum(usage.prompt_tokens for _, usage in turns)
    cached = sum(usage.prompt_tokens_details.cached_tokens for _, usage in turns)
    assert {replica for replica, _ in turns} == {replica["id"] for replica in server.replicas()}
    assert cached / total >= 0.8
    assert server.metric("prompt_tokens_total") == total
    assert server.metric("prompt_tokens_total", source="computed") == total - cached
    assert server.metric("generated_tokens_total") == sum(u.completion_tokens for _, u in turns)
    assert server.metric("requests_total", route="chat", status="200") == 40


def test_the_installed_wheel_serves_a_chat_on_its_own_compiled_kernels(server):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = server.openai.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=12, temperature=0
    )
    assert "Paris" in reply.choices[0].message.content
    features = torch.cpu.get_capabilities()
    if not features.get("avx2") or features.get("amx_bf16"):
        pytest.skip("this CPU runs on plain torch")
    for replica in server.replicas():
        files = [region.path for region in psutil.Process(replica["pid"]).memory_maps()]
        kernels = [file for file in files if "/native/_avx" in file]
        assert kernels and all(file.startswith(str(server.folder)) for file in kernels)
    assert "Running on plain torch" not in server.log


def test_a_chat_streams_and_its_next_turn_lands_on_its_prefix(server):
    messages = [{"role": "user", "content": "Name three rivers of Europe, and their lengths."}]
    create = server.openai.chat.completions.with_raw_response.create
    first = create(model=MODEL, messages=messages, max_tokens=24, temperature=0, stream=True)
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in first.parse())
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Thanks!"}]
    second = create(model=MODEL, messages=messages, max_tokens=1)
    for header in ("x-warmslot-replica", "x-warmslot-slot"):
        assert first.headers[header] == second.headers[header]
    assert len(first.headers.get_list("x-request-id")) == 1
    assert second.parse().usage.prompt_tokens_details.cached_tokens >= 48
    [slot] = [
        slot
        for slot in server.http.get("/slots").json()["slots"]
        if slot["replica"] == first.headers["x-warmslot-replica"]
        and str(slot["slot"]) == first.headers["x-warmslot-slot"]
    ]
    assert (slot["state"], slot["turns"]) == ("idle", 2)


def test_metrics_add_up_over_both_replicas(server):
    def selections():
        return [server.metric("slot_selections_total", replica=r["id"]) for r in server.replicas()]

    before = selections()
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda n: server.complete([100 + n] * 20, 4), range(10)))
    gained = [now - then for now, then in zip(selections(), before, strict=True)]
    assert sum(gained) == 10
    assert min(gained) > 0


def test_a_burst_under_one_system_prompt_spreads(server):
    with ThreadPoolExecutor(64) as pool:
        replies = list(pool.map(lambda n: server.complete([7] * 320 + [n] * 17, 4), range(64)))
    homes = [reply.headers["x-warmslot-replica"] for reply in replies]
    assert min(homes.count(replica["id"]) for replica in server.replicas()) >= 16


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_request_stops_and_releases_its_blocks(server, stream):
    before = server.metric("generated_tokens_total")
    body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    request = httpx.Request("POST", server.url, json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode() + request.content)
        wait_until(lambda: server.metric("generated_tokens_total") > before)
    wait_until(lambda: server.metric("kv_blocks", state="in_use") == 0)
    assert server.metric("requests_running") == 0
    assert server.metric("generated_tokens_total") - before < 2000


def test_only_the_documented_ports_listen_beyond_loopback(server):
    exposed = [
        role(process)
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == "LISTEN" and not _is_loopback(connection.laddr.ip)
    ]
    assert sorted(exposed) == ["Ingress", "Replica", "Replica"]


def _is_loopback(host):
    return ip_address(host.removeprefix("::ffff:")).is_loopback


def test_start_up_ends_with_the_url_and_a_command_to_try(server):
    assert wait_until(lambda: f"ready at {server.url}/v1" in server.log)
    assert f"curl {server.url}/v1/chat/completions" in server.log


def test_the_documented_metrics_are_the_exported_ones(server):
    documented = re.findall(r"^\| `(\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    exported = re.findall(r"^# TYPE warmslot_(\w+)", server.http.get("/metrics").text, re.MULTILINE)
    assert sorted(documented) == sorted(exported)
