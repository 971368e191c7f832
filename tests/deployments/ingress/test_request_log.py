"""Refusals are logged and counted, and the log's file is pure JSON."""

import json
import logging

import httpx
import pytest

from benchmarks.server import wait_until
from deployments.config import API_KEY, Settings, StartupError
from deployments.ingress.auth import Keys, protect
from deployments.ingress.metrics import RequestMetrics
from deployments.ingress.request_log import RefusalLog, RequestLog
from deployments.protocol import OverloadedError, UnavailableError
from tests.deployments.api.scripted import CHAT, HELLO
from tests.dialects import MESSAGES, RESPONSES

LONG = {"messages": [{"role": "user", "content": "secret " * 200}], "max_tokens": 999}
KEY = {"authorization": "Bearer key"}
ASK = {"messages": HELLO}


@pytest.fixture
def refuse(app, deadlines, monkeypatch, tmp_path):
    """Return a function from a request to its status, the log's lines and the counts."""
    monkeypatch.setenv(API_KEY, "key")
    log, metrics = (
        RequestLog(Settings(request_log=str(tmp_path / "new/log"))),
        RequestMetrics(["m"]),
    )
    protect(app, Keys(), deadlines)
    app.add_middleware(RefusalLog, count=metrics.refused)

    async def refuse(method, path, **options):
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            status = (await http.request(method, path, **options)).status_code
        log.close()
        samples = [sample for family in metrics.registry.collect() for sample in family.samples]
        refused = [s for s in samples if s.name == "warmslot_refused_requests_total" and s.value]
        lines = list(map(json.loads, (tmp_path / "new/log").read_text().splitlines()))
        return status, lines, {sample.labels["reason"]: sample.value for sample in refused}

    yield refuse
    log.close()


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "reason"),
    [
        ("POST", CHAT, {"json": ASK}, 401, "unauthorized"),
        ("GET", "/api/tags", {}, 404, "unknown_route"),
        ("GET", "/v1/models/health", {}, 401, "unauthorized"),
        ("GET", '/a%0A%1B[31m"', {}, 404, "unknown_route"),
        ("GET", CHAT, {"headers": KEY}, 405, "unknown_route"),
        ("POST", CHAT, {"json": {"messages": "secret"}, "headers": KEY}, 400, "invalid_request"),
        ("POST", "/tokenize", {"content": "secret", "headers": KEY}, 415, "invalid_request"),
        ("POST", CHAT, {"json": ASK | {"model": "secret"}, "headers": KEY}, 404, "unknown_model"),
        ("POST", CHAT, {"json": LONG, "headers": KEY}, 400, "context_length"),
        ("POST", MESSAGES, {"json": LONG, "headers": KEY}, 400, "context_length"),
        ("POST", MESSAGES, {"json": ASK}, 401, "unauthorized"),
        ("GET", f"{RESPONSES}/resp_1", {"headers": KEY}, 404, "unknown_response"),
    ],
)
async def test_a_refusal_is_logged_and_counted(refuse, method, path, options, status, reason):
    given, [line], counts = await refuse(method, path, **options)
    assert (given, line["status"], line["reason"], counts) == (status, status, reason, {reason: 1})
    assert line["route"].startswith(f"{method} {path[:2]}")
    assert "secret" not in str(line)


@pytest.mark.parametrize(
    ("error", "counts"),
    [
        (OverloadedError(), {"overloaded": 1}),
        (UnavailableError(), {"unavailable": 1}),
        ("stop", {}),
    ],
)
async def test_so_is_one_by_the_replicas_but_not_an_answer(refuse, engine, error, counts):
    engine.say("Hi" * (error == "stop"), then=error)
    _, lines, counted = await refuse("POST", CHAT, json=ASK, headers=KEY)
    assert (len(lines), counted) == (len(counts), counts)


def test_a_file_that_cannot_be_written_stops_the_start(tmp_path):
    with pytest.raises(StartupError, match="request_log: cannot write"):
        RequestLog(Settings(request_log=str(tmp_path)))


def test_the_log_goes_on_after_its_folder_has_been_away(tmp_path, caplog):
    folder, logger = tmp_path / "logs", logging.getLogger("warmslot.requests")
    log = RequestLog(Settings(request_log=str(folder / "log")))
    folder.rename(tmp_path / "old")
    logger.info("lost")
    wait_until(lambda: "cannot write" in caplog.text)
    folder.mkdir()
    logger.info("kept")
    log.close()
    assert (folder / "log").read_text() == "kept\n"
