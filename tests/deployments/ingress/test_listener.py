"""Ingresses that share a port."""

import os
import tempfile

import httpx
import pytest
from starlette.responses import PlainTextResponse

from deployments.config import StartupError
from deployments.ingress.listener import Listener, bind_port, claim_port
from tests.deployments.ingress.replicas import eventually


def test_only_one_application_at_a_time_has_a_port(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for claim in [claim_port(8000, "the first") for _ in range(2)]:
        with pytest.raises(StartupError, match="in use by the application the first"):
            claim_port(8000, "second")
        os.close(claim)
    os.close(claim_port(8000, "second"))


async def test_an_ingress_that_leaves_hands_its_clients_to_the_one_that_stays():
    first = bind_port("127.0.0.1", 0, is_shared=True)
    port, old = first.getsockname()[1], Listener(PlainTextResponse("old"), first, 60)
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        assert (await http.get("/")).text == "old"
        new = Listener(PlainTextResponse("new"), bind_port("127.0.0.1", port, is_shared=True), 60)
        assert (await http.get("/")).text == "old"
        old.stop_accepting()
        await eventually(lambda: not old._server.server_state.connections)
        replies = [await http.get("/", headers={"connection": "close"}) for _ in range(10)]
        assert {reply.text for reply in replies} == {"new"}
    for listener in old, new:
        listener.stop_accepting()
        listener.task.cancel()
