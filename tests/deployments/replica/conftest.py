import pytest

from deployments.config import Settings
from tests.tiny_models import build_tiny_model


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def start(engines, tiny):
    """Return a function that starts a replica on a tiny model."""
    base = {"dtype": "float32", "chunk_size": 16, "kv_cache_tokens": 512, "threads": 1}
    return lambda **changes: engines.replica(Settings(**base | changes), tiny)
