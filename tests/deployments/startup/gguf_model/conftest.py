import pytest

from tests.tiny_gguf import FOR_BLOCKS, write_gguf
from tests.tiny_models import build_tiny_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "warmslot" / "gguf"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("tiny"), num_hidden_layers=1, **FOR_BLOCKS)


@pytest.fixture
def write(tiny, tmp_path):
    def write(name="model.gguf", format="Q8_0", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(tmp_path / name, tiny, format, **options)

    return write
