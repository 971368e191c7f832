import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.resources import MODEL

os.environ["HF_HUB_OFFLINE"] = "1"  # `make install` has fetched the model.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_dir():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MODEL, "config.json")).parent
