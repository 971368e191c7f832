"""`GET /profile`, with toy replicas."""

from dataclasses import astuple, replace
from unittest.mock import Mock

import httpx
import pytest

from cache.profile import Work
from deployments.config import ADMIN_KEY, API_KEY
from deployments.ingress.admin import admin_routes
from deployments.ingress.auth import Keys, protect
from deployments.replay.profiles import read_profile
from tests.cache.test_profile import KNOWN, timed_steps
from tests.deployments.ingress.replicas import Control


@pytest.fixture
def serve(app, new_fleet, deadlines):
    async def serve(*controls):
        fleet = await new_fleet(dict(zip("abcd", controls, strict=False)))
        app.include_router(admin_routes({"m": Mock(fleet=fleet)}, None, None, None))
        protect(app, Keys(), deadlines)
        return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")

    return serve


def having_run(steps):
    control = Control("", None)
    for step in steps:
        control.state.rates.stepped(*step)
    return control


async def opened(http, folder):
    (path := folder / "profile.json").write_bytes((await http.get("/profile")).content)
    return read_profile(str(path))


async def test_the_profile_is_the_middle_replicas_and_the_simulator_opens_it(serve, tmp_path):
    profiles = [replace(KNOWN, token_s=factor * KNOWN.token_s) for factor in (9, 0.5, 1)]
    controls = [having_run(timed_steps(profile, 0, noise=0)[:100]) for profile in profiles]
    found = await opened(await serve(*controls, Control("", None)), tmp_path)
    assert astuple(found.profile) == pytest.approx(astuple(KNOWN), rel=0.05, abs=0)
    assert (found.engine, found.max_running, found.max_batch_tokens) == ("torch", 8, 256)


@pytest.mark.parametrize("age_s", [0, 600, 35 * 3600, 10**6])
async def test_a_copys_rate_is_as_it_was_measured_however_long_ago(serve, tmp_path, age_s):
    control = having_run(timed_steps(KNOWN, 0)[:10])
    for now in -2 * age_s, -age_s:
        control.state.rates.copied("ram", 5000, 0.1, now)
    found = await opened(await serve(control), tmp_path)
    assert (found.ram_rate, found.disk_rate, found.peer_rate) == (pytest.approx(50_000), None, None)


@pytest.mark.parametrize(
    "works", [[], [Work(63), Work(decode_tokens=1)], [Work(1000)]], ids=["idle", "short", "prefill"]
)
async def test_before_anything_is_measured_it_says_what_is_lacking(serve, works):
    response = await (await serve(having_run((work, 0.1) for work in works))).get("/profile")
    assert response.status_code == 503
    assert "a prompt of 64 tokens and decoded" in response.json()["error"]["message"]


async def test_only_the_admin_key_gets_the_profile(serve, monkeypatch):
    monkeypatch.setenv(API_KEY, "user")
    monkeypatch.setenv(ADMIN_KEY, "admin")
    http = await serve(having_run(timed_steps(KNOWN, 0)[:10]))
    for key, status in ("", 401), ("user", 401), ("admin", 200):
        assert (await http.get("/profile", headers={"x-api-key": key})).status_code == status
