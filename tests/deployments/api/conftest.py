from dataclasses import replace
from functools import cache

import httpx
import pytest

from cache.hashing import BlockHasher
from deployments.api.admission import Budget
from deployments.api.deadlines import Deadlines
from deployments.api.routes import create_app
from deployments.api.served_model import ServedModel
from tests.deployments.api.scripted import Recorder, ScriptedEngine, serving
from tests.families import save_family


@pytest.fixture(scope="session")
def model(model_dir):
    return ServedModel.load(model_dir, "org/smol", 256, BlockHasher(4))


@pytest.fixture(scope="session")
def load_family(model_dir, tmp_path_factory):
    @cache
    def load(family):
        save_family(folder := tmp_path_factory.mktemp("family"), model_dir, family)
        return ServedModel.load(folder, family, 8192, BlockHasher(16))

    return load


@pytest.fixture
def engine(model):
    return ScriptedEngine(model.tokenizer)


@pytest.fixture
def observer():
    return Recorder()


@pytest.fixture
def max_context(model):
    return model.max_context


@pytest.fixture
def deadlines():
    return Deadlines()


@pytest.fixture
def budget():
    return Budget()


@pytest.fixture
def services(engine, model, observer, max_context, deadlines, budget):
    model = replace(model, max_context=max_context)
    return serving(engine, model, observer, deadlines=deadlines, budget=budget)


@pytest.fixture
def app(services):
    return create_app(services)


@pytest.fixture
async def http(app):
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        yield client
