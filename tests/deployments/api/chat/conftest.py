import pytest

from tests.deployments.api.chat.models import LLAMA_LIKE, QWEN_LIKE, TAGS, Model


@pytest.fixture(scope="session")
def smol(model_dir):
    return Model.with_template(model_dir)


@pytest.fixture(scope="session")
def llama(model_dir):
    return Model.with_template(model_dir, LLAMA_LIKE)


@pytest.fixture(scope="session", params=["tags as text", "added tags", "special tags"])
def qwen(model_dir, request):
    added = () if request.param == "tags as text" else TAGS
    return Model.with_template(model_dir, QWEN_LIKE, added, special=request.param == "special tags")
