"""The file of teams, and what a team's key opens."""

import asyncio
import gzip
import hashlib
import pickle

import httpx
import pytest
from starlette.responses import Response

from cache.shares import Team
from deployments.config import ADMIN_KEY, API_KEY, TEAMS_FILE, Settings, StartupError
from deployments.ingress.auth import Keys, protect
from deployments.ingress.teams import TeamsFile, digest
from tests.deployments.api.scripted import BODIES, CHAT

HASHED = hashlib.sha256(b"b-key").hexdigest()
GOOD = f"a:\n  key: a-key\n  weight: 2.5\nb:\n  key_sha256: {HASHED}\n  models: [x, y]\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    (path := tmp_path / "teams.yaml").write_text(GOOD)
    monkeypatch.setenv(TEAMS_FILE, str(path))
    return path


@pytest.fixture
def guarded(file, app, deadlines):
    def build():
        app.add_route("/slots", lambda request: Response())
        protect(app, keys := Keys(), deadlines)
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
        return http, keys

    return build


def key(text):
    return {"authorization": f"Bearer {text}"}


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode(),
        GOOD.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        gzip.compress(GOOD.encode()),
        GOOD.replace("weight", "Weight").replace(HASHED, HASHED.upper()).encode(),
        GOOD.replace("[x, y]", "x, y").replace(": ", ":\u00a0").encode(),
    ],
    ids=["plain", "windows", "utf-16", "gzip", "case", "typed"],
)
def test_it_is_read_as_people_save_it(file, saved):
    file.write_bytes(saved)
    teams = TeamsFile(str(file)).teams
    a, b = teams[digest("a-key")], teams[digest("b-key")]
    assert (a.team.name, a.team.weight, a.models) == ("a", 2.5, None)
    assert (b.team.name, b.team.weight, b.models) == ("b", 1, {"x", "y"})


@pytest.mark.parametrize("typed", ["0123", "1e5", "no"])
def test_a_key_stays_the_text_that_was_typed(file, typed):
    file.write_text(f"a:\n  key: {typed}\n")
    assert list(TeamsFile(str(file)).teams) == [digest(typed)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must map each team's name"),
        ("- SECRET", "must map each team's name"),
        ("a: SECRET", "team number 1: its fields can be"),
        ("a: {key: x, SECRET: 1}", "its fields can be"),
        ("a: {key: [SECRET", "line 1: not valid YAML"),
        ("a: {key: *SECRET}", "not valid YAML"),
        ("a:\n\tkey: SECRET", "line 2: not valid YAML: use spaces in place of tabs"),
        ("a: {key: SECRET too}", "without spaces"),
        *((f"a: {{key: {word}}}", "its key is missing") for word in ("null", "~", "None")),
        ("a: {key: }", "it needs a key"),
        ("a: {key_sha256: SECRET}", "64 hex digits"),
        (f"a: {{key: SECRET, key_sha256: {HASHED}}}", "or else"),
        ("a: {key: SECRET}\nb: {key: SECRET}", "team number 2: its key is another team's"),
        ("a: {key: SECRET}\na: {key: x}", "line 2: this name is also on line 1"),
        ("a: {key: own}", "one of the server's own"),
        ("default: {key: SECRET}", "is not 'default'"),
        ('"a\\nb": {key: SECRET}', "a name has"),
        *((f"a: {{key: SECRET, weight: {w}}}", "its weight") for w in ("0", "-1", "nan", "[1]")),
        ("a: {key: SECRET, models: }", "Leave the field out for all"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_stops_a_start_but_not_a_server_and_is_never_quoted(file, caplog, text, message):
    running = TeamsFile(str(file), [digest("own")])
    file.write_text(text)
    with pytest.raises(StartupError, match=message) as caught:
        TeamsFile(str(file), [digest("own")])
    running.reload()
    running.reload()
    assert digest("a-key") in running.teams
    assert caplog.text.count("The teams stay as they were") == 1
    assert "SECRET" not in f"{caught.value} {caplog.text}"


async def test_a_model_that_is_not_served_is_warned_of(file, caplog):
    following = asyncio.create_task(TeamsFile(str(file)).follow({"x"}))
    await asyncio.sleep(0)
    following.cancel()
    assert "not served: ['y']" in caplog.text


def test_the_settings_say_only_that_there_is_a_file(file):
    assert Settings().key_variables == (TEAMS_FILE,)
    assert b"a-key" not in pickle.dumps(Settings())


async def test_teams_alone_close_every_route_and_open_only_the_api(guarded, engine):
    http, _ = guarded()
    for headers, status in ({}, 401), (key(HASHED), 401), (key("a-key"), 200):
        assert (await http.post(CHAT, json=BODIES[CHAT], headers=headers)).status_code == status
        refusal = await http.get("/slots", headers=headers)
        assert refusal.status_code == 401 and ADMIN_KEY in refusal.text
    assert (engine.requests[0].team, engine.requests[0].team.weight) == (Team("a"), 2.5)


async def test_the_api_key_is_one_more_team_and_still_the_operators(guarded, engine, monkeypatch):
    monkeypatch.setenv(API_KEY, "shared")
    http, _ = guarded()
    await http.post(CHAT, json=BODIES[CHAT], headers=key("shared"))
    assert engine.requests[0].team == Team("default")
    assert (await http.get("/slots", headers=key("shared"))).status_code == 200


async def test_a_stored_response_is_its_teams_even_under_a_new_key(guarded, file):
    file.write_text("a: {key: a-key}\nb: {key: b-key}")
    http, keys = guarded()
    made = await http.post("/v1/responses", json={"input": "Hi"}, headers=key("a-key"))
    file.write_text("a: {key: new-key}\nb: {key: a-key}")
    keys.file.reload()
    path, after = f"/v1/responses/{made.json()['id']}", {"previous_response_id": made.json()["id"]}
    for given, status in ("b-key", 401), ("a-key", 404), ("new-key", 200):
        assert (await http.get(path, headers=key(given))).status_code == status
        reply = await http.post("/v1/responses", json={"input": "Hi"} | after, headers=key(given))
        assert reply.status_code == status


async def test_a_team_gets_no_diagnosis_from_anothers_traffic(guarded, file):
    file.write_text("a: {key: a-key}\nb: {key: b-key}")
    http, _ = guarded()

    async def send(given, system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
        body = {"messages": messages, "prompt_cache_key": "session"}
        return (await http.post(CHAT, json=body, headers=key(given))).headers

    await send("a-key", "It is Monday.")
    assert "x-warmslot-rewritten" not in await send("b-key", "It is Tuesday.")
    assert (await send("a-key", "It is Tuesday."))["x-warmslot-rewritten"] == "system"
