"""Clients on real sockets that read slowly, or not at all."""

import asyncio
import json
import pickle
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import uvicorn

from deployments.api import slow_clients
from deployments.ingress.listener import Listener, bind_port
from deployments.proxy import Bounded
from tests.deployments.api.scripted import COMPLETIONS

SECONDS = 2
BODY = json.dumps({"prompt": "word " * 1500, "n": 128, "echo": True, "logprobs": 2}).encode()


@pytest.fixture
def max_context():
    return 2048


@pytest.fixture(params=["own listener", "proxy"])
async def client(request, app, deadlines):
    """A connection that has asked for megabytes. Its small buffer shows each read to the server."""
    listening, ended = bind_port("127.0.0.1", 0), asyncio.Event()

    async def proxy(scope, receive, send):
        pickle.dumps(scope)  # As Serve does.
        await send({"type": "http.response.start", "status": 200})
        for _ in range(64):
            await send({"type": "http.response.body", "body": bytes(2**18), "more_body": True})

    async def noting_its_end(scope, receive, send):
        try:
            await (Bounded(proxy, SECONDS) if is_proxy else app)(scope, receive, send)
        finally:
            ended.set()

    is_proxy, deadlines.send_s = request.param == "proxy", SECONDS
    if is_proxy:
        config = uvicorn.Config(noting_its_end, lifespan="off", log_config=None)
        serving = asyncio.create_task(uvicorn.Server(config).serve([listening]))
    else:
        serving = Listener(noting_its_end, listening, 3600).task
    with listening, socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(listening.getsockname())
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
        connection.sendall(f"{head}content-length: {len(BODY)}\r\n\r\n".encode() + BODY)
        connection.setblocking(False)
        await asyncio.get_running_loop().sock_recv(connection, 1)
        yield connection, ended
        serving.cancel()


async def test_a_client_that_reads_2_kb_a_second_is_served(client):
    connection, ended = client
    for _ in range(10 * 3 * SECONDS):  # The server's timer shares this loop, and waits as it does.
        assert await asyncio.get_running_loop().sock_recv(connection, 200)
        await asyncio.sleep(0.1)
    assert not ended.is_set()


async def test_a_client_that_reads_nothing_is_dropped(client):
    await asyncio.wait_for(client[1].wait(), 120)


@pytest.mark.parametrize(
    ("unsent", "num_looks"), [([9], 5), ([9, 9, 8], 11)], ids=["never", "once"]
)
async def test_a_client_that_has_read_slowly_gets_twice_as_long(monkeypatch, unsent, num_looks):
    """With ordinary buffers its kernel reports progress only every 128 KiB, over a minute apart."""
    counts = Mock(side_effect=unsent + unsent[-1:] * 20)
    monkeypatch.setattr(slow_clients, "_count_unsent", counts)
    slow_clients.note_connection(scope := {}, Mock(__self__=SimpleNamespace(transport=Mock())))
    with pytest.raises(TimeoutError):
        await slow_clients.send_while_read(scope, lambda _: asyncio.Future(), {}, 0.004)
    assert counts.call_count == num_looks
