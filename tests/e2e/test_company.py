"""One server with two real models, an adapter and teams, started from a `config` file."""

import hashlib
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from benchmarks.server import SERVE, cached_tokens, free_port, run_server, wait_until
from tests.dashboards.prometheus import TEAM_PANELS, queries
from tests.e2e.prompts import prompt, text
from tests.e2e.scraping import next_scrape, prometheus, values
from tests.resources import MODEL, SECOND_MODEL
from tests.tiny_adapters import build_adapter

KEYS = {name: f"sk-{name}-4f1c9e" for name in ("red", "blue", "guest", "operator")}
TEAMS = {
    "red": {"key": KEYS["red"], "weight": 2},
    "blue": {"key_sha256": hashlib.sha256(KEYS["blue"].encode()).hexdigest()},
    "guest": {"key": KEYS["guest"], "models": [SECOND_MODEL]},
}
_seeds = count()


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_dir):
    folder, port = tmp_path_factory.mktemp("company"), free_port()
    for name, seed in ("tuned", 1), ("retrained", 2):
        build_adapter(folder / name, model_dir, seed=seed, spread=0.05)
    small = {"model": MODEL, "served_model_name": "small", "lora_adapters": {"tuned": "tuned"}}
    config = {
        "replicas": 1,
        "kv_cache_tokens": 2048,
        "chunk_size": 32,
        "ram_cache": 0,
        "disk_cache_dir": "kv",
        "request_log": "log",
        "port": 1,
        "models": [small | {"disk_cache": "64MiB"}, {"model": SECOND_MODEL, "max_context": 512}],
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "teams.yaml").write_text(yaml.safe_dump(TEAMS))
    keys = {"WARMSLOT_TEAMS_FILE": "teams.yaml", "WARMSLOT_ADMIN_KEY": KEYS["operator"]}
    command = [SERVE, "run", "deployments.local:app", "config=config.yaml", f"port={port}"]
    with run_server(command, port, keys, folder) as server:
        server.folder, server.http.headers["x-api-key"] = folder, KEYS["operator"]
        wait_until(lambda: "is ready" in server.log, 120)
        yield server


def call(server, team, method, path, **body):
    return server.http.request(method, path, json=body or None, headers={"x-api-key": KEYS[team]})


def complete(server, team, model, tokens, **fields):
    body = {"model": model, "prompt": tokens, "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return call(server, team, "POST", "/v1/completions", **body | fields)


def test_two_models_answer_at_one_url_each_with_its_own_hits(server):
    question = "Please answer in one short sentence: what is the capital of France?"
    for model in "small", SECOND_MODEL:
        body = {"model": model, "messages": [{"role": "user", "content": question}]}
        first, again = (
            call(
                server, "red", "POST", "/v1/chat/completions", **body, temperature=0, max_tokens=12
            )
            for _ in range(2)
        )
        assert "Paris" in first.json()["choices"][0]["message"]["content"]
        assert (first.json()["model"], cached_tokens(first), cached_tokens(again)) == (model, 0, 32)
        assert server.metric("prompt_tokens_total", model=model, source="device") == 32
        assert server.metric("requests_total", model=model, status="200") == 2
        assert server.metric("team_tokens_total", model=model, team="red", kind="cached") == 32
        assert server.metric("team_requests_total", model=model, team="red") == 2
        assert server.metric("team_compute_seconds_total", model=model, team="red") > 0
        [replica] = server.http.get("/replicas", params={"model": model}).json()["replicas"]
        assert (replica["model"], replica["id"]) == (model, first.headers["x-warmslot-replica"])
        assert f"\n{model}: engine=torch" in server.log
    assert all("model" in sample.labels for sample in server.samples())


def test_a_team_sees_and_uses_only_its_models(server):
    def listed(team):
        cards = call(server, team, "GET", "/v1/models").json()["data"]
        return {card["id"]: card["max_model_len"] for card in cards}

    assert listed("red") == {"small": 2048, "tuned": 2048, SECOND_MODEL: 512}
    assert listed("guest") == {SECOND_MODEL: 512}
    assert complete(server, "guest", "small", [1, 2]).status_code == 404
    assert call(server, "red", "GET", "/replicas").status_code == 401


def test_a_team_gets_no_hit_and_no_draft_from_another(server):
    def run(team):
        before = server.metric("draft_tokens_total", outcome="accepted")
        reply = complete(
            server, team, "small", prompt(11, 40), max_tokens=24, temperature=1, seed=5
        )
        return cached_tokens(reply), server.metric(
            "draft_tokens_total", outcome="accepted"
        ) - before

    first, others, own = run("red"), run("blue"), run("red")
    assert (first[0], others[0], own[0]) == (0, 0, 32)
    assert max(first[1], others[1]) < own[1]
    plans = [
        server.http.post("/route", params={"team": team}, json={"prompt": prompt(11, 40)}).json()
        for team in ("red", "guest")
    ]
    assert [plan["predicted_tokens"] for plan in plans] == [32, 0]


def test_another_adapter_or_a_retrained_one_is_a_miss_also_on_disk(server):
    tokens = prompt(12, 70)
    base, tuned = (complete(server, "red", model, tokens) for model in ("small", "tuned"))
    assert (tuned.json()["model"], cached_tokens(tuned)) == ("tuned", 0)
    assert text(tuned) != text(base)
    for _ in range(3):  # These push it off the device.
        complete(server, "red", "small", prompt(100 + next(_seeds), 700), max_tokens=1)
    again = complete(server, "red", "tuned", tokens)
    assert text(again) == text(tuned)
    assert server.metric("prompt_tokens_total", source="disk") == cached_tokens(again) == 64

    shutil.copytree(server.folder / "retrained", server.folder / "tuned", dirs_exist_ok=True)

    def changed():
        reply = complete(server, "red", "tuned", tokens)
        return reply.status_code == 200 and text(reply) != text(tuned) and [reply]

    [retrained] = wait_until(changed)
    assert cached_tokens(retrained) == 0
    assert cached_tokens(complete(server, "red", "small", tokens)) == 64


def test_clearing_one_model_leaves_the_other(server):
    for model in "small", SECOND_MODEL:
        complete(server, "blue", model, prompt(13, 20))
    assert len(server.http.delete("/cache", params={"model": "small"}).json()["cleared"]) == 1
    again = [complete(server, "blue", model, prompt(13, 20)) for model in ("small", SECOND_MODEL)]
    assert list(map(cached_tokens, again)) == [0, 16]


def test_prometheus_answers_the_teams_panels(server, tmp_path):
    with prometheus(server, tmp_path) as http:
        for seed in 14, 15:  # A rate needs two samples of each series.
            for team in "red", "red", "blue":
                complete(server, team, "small", prompt(seed, 20)).raise_for_status()
            assert complete(server, "blue", "small", [seed] * 3000).status_code == 400
            at = next_scrape(http)
        panels = queries(window="5m", models=["small"])
        shown = {title: sorted(values(http, *panels[title], at)) for title in TEAM_PANELS}
    assert [title for title, answer in shown.items() if not answer] == []
    blue, red = shown["Hit rate by team"]
    assert 0 == blue < red < 1
    less, more = shown["Share of computing time"]
    assert less > 0 and less + more == pytest.approx(1)
    assert sum(rate > 0 for rate in shown["Refusals by team"]) == 1


def test_a_bad_teams_file_changes_nothing_and_a_removed_key_stops_working(server):
    def status(team):
        return call(server, team, "GET", "/v1/models").status_code

    (file := server.folder / "teams.yaml").write_text(f"red:\n  key: [{KEYS['red']}\n")
    wait_until(lambda: "The teams stay as they were" in server.log)
    assert status("guest") == 200
    file.write_text(yaml.safe_dump({name: TEAMS[name] for name in ("red", "blue")}))
    wait_until(lambda: status("guest") == 401, 10)
    assert status("red") == status("blue") == 200


def test_killing_one_models_replicas_fails_no_request_to_the_other(server):
    def keep_asking():
        statuses = []
        while not done.is_set():
            statuses.append(complete(server, "red", "small", prompt(200 + next(_seeds), 8)))
            time.sleep(0.2)
        return [reply.status_code for reply in statuses]

    def health(**params):
        reply = httpx.get(f"{server.url}/health", params=params, trust_env=False)
        return reply.status_code, reply.json()["status"]

    done, [victim] = threading.Event(), [r for r in server.replicas() if r["model"] != "small"]
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            psutil.Process(victim["pid"]).kill()
            wait_until(lambda: health() == (200, "degraded"))
            assert health(model=SECOND_MODEL) == (503, "unavailable")
            assert complete(server, "red", SECOND_MODEL, [1, 2]).status_code == 503
            wait_until(lambda: health() == (200, "ok"), 240)
        finally:
            done.set()
    assert set(asking.result()) == {200}
    assert complete(server, "red", SECOND_MODEL, [1, 2]).status_code == 200


def test_no_key_is_in_a_log_a_metric_or_what_serve_was_given(server):
    lines = (server.folder / "log").read_text()
    assert ("small", "red") in {
        (e.get("model"), e["team"]) for e in map(json.loads, lines.splitlines())
    }
    files = {
        Path(file.path)
        for process in server.processes()
        if "gcs_server" in process.name()
        for file in process.open_files()
    }
    [folder] = {file.parent for file in files if file.parent.name == "logs"}
    logs = [file.read_text(errors="replace") for file in folder.rglob("*") if file.is_file()]
    commands = [" ".join(process.cmdline()) for process in server.processes()]
    everything = "".join([server.log, lines, server.http.get("/metrics").text, *logs, *commands])
    assert [key for key in KEYS.values() if key in everything] == []
