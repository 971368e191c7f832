"""Several models and adapters behind one API, and whose cache a request may use."""

import asyncio
from dataclasses import replace
from itertools import product
from unittest.mock import AsyncMock, Mock

import httpx
import pytest

from cache.shares import NO_TEAM, Team
from deployments.api.admission import Budget, Ticket
from deployments.api.backends import Backend, Replicas
from deployments.api.credentials import CALLER, Caller
from deployments.api.jobs import Services
from deployments.api.response_store import ResponseStore
from deployments.api.routes import create_app
from deployments.config import Settings
from deployments.ingress import deployment, pool
from deployments.protocol import Adapter, OverloadedError
from tests.deployments.api.scripted import BODIES, CHAT, COMPLETIONS, HELLO, ScriptedEngine

TUNED = Adapter("tuned", "d1", 10)
ROUTES = BODIES | {
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 8},
}


class Queues(Replicas):
    is_full = False

    def has_room(self, team):
        return not self.is_full


@pytest.fixture
def backends(model, observer):
    models = (
        replace(model, name="a", aliases=("*",)),
        replace(model, name="b", aliases=("bee",), adapters={"tuned": TUNED}, max_context=200),
    )
    return [Backend(ScriptedEngine(model.tokenizer), each, observer, Queues()) for each in models]


@pytest.fixture
def outcomes():
    return []


@pytest.fixture
def client(backends, outcomes):
    app = create_app(Services(backends, outcomes.append))

    def client(team=NO_TEAM, models=None):
        async def as_caller(scope, receive, send):
            await app(scope | {CALLER: Caller("key", team, models)}, receive, send)

        return httpx.AsyncClient(transport=httpx.ASGITransport(as_caller), base_url="http://x")

    return client


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("name", "meant", "number"),
    [(None, "a", 0), ("other", "a", 0), ("bee", "b", 1), ("tuned", "tuned", 1)],
)
async def test_the_body_picks_the_model(client, backends, outcomes, path, name, meant, number):
    reply = await client().post(path, json=ROUTES[path] | {"model": name})
    [request] = backends[number].engine.requests
    assert (reply.json()["model"], outcomes[0].model) == (meant, "ab"[number])
    assert request.adapter == (TUNED if name == "tuned" else None)
    assert request.hashes == backends[0].model.hasher.hash(request.prompt, request.salt)


async def test_a_team_is_told_only_of_its_own_models(client, outcomes):
    http = client(Team("t"), {"b"})
    cards = (await http.get("/v1/models")).json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [("b", 200), ("bee", 200)]
    assert (await http.post(CHAT, json=BODIES[CHAT])).json()["model"] == "b"
    for name in "a", "tuned", "other":
        reply = await http.post(CHAT, json=BODIES[CHAT] | {"model": name})
        assert (reply.status_code, outcomes[-1].model, outcomes[-1].team) == (404, "", Team("t"))
        assert "The model is 'b'." in reply.text
        assert (await http.get(f"/v1/models/{name}")).status_code == 404
        assert (
            await http.post("/tokenize", json={"prompt": "x", "model": name})
        ).status_code == 404


async def test_a_model_that_takes_any_name_does_not_answer_for_a_forbidden_one(client):
    reply = await client(Team("t"), {"a"}).post(CHAT, json=BODIES[CHAT] | {"model": "b"})
    assert reply.status_code == 404


@pytest.mark.parametrize("path", ROUTES)
async def test_one_models_full_queues_refuse_only_its_own_requests(client, backends, path):
    backends[0].replicas.is_full = True
    replies = [await client().post(path, json=ROUTES[path] | {"model": name}) for name in "ab"]
    assert [reply.status_code for reply in replies] == [429, 200]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_no_two_of_teams_adapters_and_salts_share_a_hash(client, backends, path):
    model, body = backends[1].model, BODIES[path] | {"prompt": "One two three four five."}
    for digest, team, salt in product(("d1", "d2", ""), (NO_TEAM, Team("t"), Team("u")), ("", "s")):
        model.adapters["tuned"] = replace(TUNED, digest=digest)
        fields = {"model": "tuned" if digest else "b", "cache_salt": salt}
        await client(team).post(path, json=body | fields)
    requests = backends[1].engine.requests
    assert len({request.hashes[0] for request in requests}) == len(requests) == 18
    assert requests[12].hashes == model.hasher.hash(requests[12].prompt)  # as in every release
    for forged in requests[0].salt, requests[0].salt.strip():
        await client().post(path, json=body | {"model": "b", "cache_salt": forged})
    assert all(request.hashes != requests[0].hashes for request in requests[1:])


def test_a_team_below_its_share_takes_memory_from_the_queued_requests_of_one_above():
    def admit(team, dropped):
        ticket = Ticket(budget, lambda: dropped.append(ticket), team).__enter__()
        try:
            ticket.prompts.add(2**20)
        except OverloadedError:
            ticket.__exit__()
            return None
        return ticket

    budget, dropped = Budget(lambda: 32 * 2**20), []
    flood = list(iter(lambda: admit(Team("flood"), dropped), None))
    assert len(flood) == 30 and not dropped
    flood[-1].is_answering = True
    others = list(iter(lambda: admit(Team("other", 2), dropped), None))
    assert len(others) == 20
    assert dropped == flood[-2 : -2 - len(dropped) : -1]


async def test_a_full_store_forgets_the_responses_of_the_team_with_the_most():
    store = ResponseStore(10_000)
    store.write({b"quiet": "x" * 700}, Team("quiet"))
    for number in range(30):
        store.write({bytes([number]): "x" * 700}, Team("flood"))
    assert store.read_own([b"quiet", bytes([20]), bytes([21])]).keys() == {b"quiet", bytes([21])}


async def test_a_model_whose_files_are_missing_is_down_alone_until_they_are_back(
    model_dir, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(deployment, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(pool, "count_wanted", AsyncMock(return_value=1))
    monkeypatch.setattr(pool, "chat_facts", lambda planner: {})
    folders = {"lost": tmp_path / "lost", "kept": model_dir}
    ingress = Mock(_backends=[], _tasks=[], _pools={})
    for name, folder in folders.items():
        settings = Settings(model=str(folder), served_model_name=name)
        ingress._pools[name] = pool.Pool(settings, Mock(), "id", None)
    for each in ingress._pools.values():
        await deployment.Ingress._load(ingress, each)
    transport = httpx.ASGITransport(create_app(Services(ingress._backends)))
    http = httpx.AsyncClient(transport=transport, base_url="http://x")

    async def statuses():
        bodies = [{"prompt": "x", "model": name} for name in (None, "lost", "kept")]
        return [(await http.post("/tokenize", json=body)).status_code for body in bodies]

    assert await statuses() == [503, 503, 200] and "lost gets no requests" in caplog.text
    folders["lost"].symlink_to(model_dir)
    await asyncio.wait_for(*ingress._tasks, 60)
    assert await statuses() == [200] * 3
