import pytest

from benchmarks.server import serve_run
from tests.resources import BOTH_ENGINES


@pytest.fixture(scope="session", params=BOTH_ENGINES)
def either_server(request):
    """Two float32 replicas with room for 64 blocks each. Starting is slow, so tests share them."""
    sizes = {"kv_cache_tokens": 1024, "chunk_size": 32}
    with serve_run(engine=request.param, dtype="float32", **sizes) as server:
        server.engine = request.param
        yield server


@pytest.fixture
def empty_server(either_server):
    either_server.http.delete("/cache").raise_for_status()
    return either_server
