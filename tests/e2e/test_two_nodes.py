"""A Ray of two nodes with one replica each. The last test loses a node."""

import secrets
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import pytest
import yaml

from benchmarks.server import SERVE, cached_tokens, run_server, wait_until
from tests.e2e.nodes import Node, require_namespaces
from tests.e2e.prompts import home, prompt, text
from tests.e2e.streams import crowd_out, read_stream
from tests.e2e.test_cluster_file import private_environment
from tests.resources import MODEL, ROOT

SMALL = {
    "model": MODEL,
    "engine": "torch",
    "device": "cpu",
    "dtype": "float32",
    "replicas": 2,
    "threads": 1,  # Each node has one CPU to reserve.
    "kv_cache_tokens": 2048,
    "chunk_size": 32,
    "ram_cache": "64MiB",
    "speculation": False,  # Drafts would finish a repeated answer before its node could be lost.
}
NUMBERS = count()

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def nodes():
    require_namespaces()
    with closing(Node("head", "10.0.0.1")) as head, closing(Node("worker", "10.0.0.2")) as worker:
        head.connect(worker)
        yield head, worker


@pytest.fixture(scope="module")
def server(nodes, tmp_path_factory):
    head, worker = nodes
    folder = tmp_path_factory.mktemp("cluster")
    config = yaml.safe_load((ROOT / "deployments/gpu.yaml").read_text())
    config["applications"][0]["args"] = SMALL | {"port": 8000}
    (folder / "small.yaml").write_text(yaml.safe_dump(config))
    address = f"{head.address}:6379"
    env = private_environment(folder) | {
        "RAY_ADDRESS": address,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # Or Ray stays on loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }
    with ExitStack() as stack:
        # Ray uses the head's path on every node, and its sockets need a short one.
        temp = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp"))
        roles = {
            head: ["--head", "--include-dashboard=false", f"--temp-dir={temp}"],
            worker: [f"--address={address}"],
        }
        for node, role in roles.items():
            (folder / node.name).mkdir()
            node.run("mount", "--bind", folder / node.name, temp)
            sizes = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={2**27}"]
            ray = [SERVE.with_name("ray"), "start", f"--node-ip-address={node.address}"]
            node.run(*ray, *role, *sizes, env=env)
        stack.enter_context(head.network())
        command = head.command(SERVE, "run", folder / "small.yaml")
        server = stack.enter_context(run_server(command, 8000, env))
        stack.callback(head.close)  # Serve's own shutdown would wait for the lost node.
        server.on = {replica["node"]: replica["id"] for replica in server.replicas()}
        yield server


def begin_on(server, node, length):
    """Return a prompt that only this node's replica has seen."""
    for _ in range(5):
        # Equally empty replicas share a burst. One request at a time may keep going to the same.
        server.http.delete("/cache").raise_for_status()
        prompts = [prompt(next(NUMBERS), length) for _ in range(6)]
        with ThreadPoolExecutor(len(prompts)) as pool:
            homes = [home(reply.raise_for_status()) for reply in pool.map(server.complete, prompts)]
        if server.on[node] in homes:
            return prompts[homes.index(server.on[node])]
    pytest.fail(f"no new conversation went to {node}")


def test_turns_follow_their_prefix_and_metrics_cover_both_nodes(server):
    for node in "head", "worker":
        reply = server.complete([*begin_on(server, node, 64), 5, 6, 7])
        assert (home(reply), cached_tokens(reply)) == (server.on[node], 64)
        assert server.metric("replica_up", replica=server.on[node]) == 1
        assert server.metric("prompt_tokens_total", replica=server.on[node], source="device") == 64


def test_a_conversation_that_load_moves_pulls_its_prefix_from_the_other_node(server):
    tokens = begin_on(server, "worker", 200)
    at_home = text(server.complete(tokens, 4))
    moved = crowd_out(server, tokens, server.on["worker"], 4)
    assert (home(moved), text(moved), cached_tokens(moved)) == (server.on["head"], at_home, 192)
    assert server.metric("prompt_tokens_total", replica=server.on["head"], source="peer") == 192
    wait_until(lambda: server.metric("kv_blocks", state="in_use") == 0)


def test_a_stream_outlives_the_silent_loss_of_its_node(server, nodes):
    _, worker = nodes
    body = {"prompt": begin_on(server, "worker", 64), "max_tokens": 48, "temperature": 0}
    undisturbed = text(server.complete(**body))
    chunks = count(1)

    def lose_worker():
        if next(chunks) == 3:
            worker.unplug()  # First, so that the head never sees a connection close.
            worker.close()

    assert read_stream(server, body, lose_worker) == (undisturbed, (64, 48), server.on["worker"])
    assert server.metric("failovers_total") == 1
    wait_until(lambda: [replica["node"] for replica in server.replicas()] == ["head"])
    assert home(server.complete(body["prompt"])) == server.on["head"]
    assert server.is_ready()
