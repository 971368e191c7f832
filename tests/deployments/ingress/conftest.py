import json
import logging

import pytest

from deployments.config import Settings
from deployments.ingress import fleet as fleet_module
from deployments.ingress import request_log
from deployments.ingress.fleet import Fleet
from deployments.ingress.metrics import FleetMetrics
from tests.deployments.api.conftest import (  # noqa: F401
    app,
    budget,
    deadlines,
    engine,
    max_context,
    model,
    observer,
    services,
)
from tests.deployments.ingress.replicas import Calls, Control, eventually


@pytest.fixture
def calls():
    return Calls()


@pytest.fixture
def controls(calls):
    return {name: Control(name, calls) for name in "ab"}


@pytest.fixture
async def new_fleet(calls, monkeypatch):
    monkeypatch.setattr(fleet_module, "_POLL_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(fleet_module, "_RETRY_SECONDS", 0.001)
    fleets = []

    async def start(controls, **changes):
        settings = Settings(replicas=2, max_queued=4, **changes)
        fleets.append(fleet := Fleet(settings, FleetMetrics(), calls.wake))
        fleet.set_members(controls)
        await eventually(lambda: fleet.ready() == controls.keys())
        return fleet

    yield start
    for fleet in fleets:
        fleet.close()


@pytest.fixture
def logged(monkeypatch, caplog):
    """The lines of the request log, whatever an earlier test has done to its logger."""
    lines = []
    caplog.set_level(logging.INFO, request_log.logger.name)
    monkeypatch.setattr(request_log.logger, "info", lambda _, line: lines.append(json.loads(line)))
    return lines
