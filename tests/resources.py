"""The real model and the public data that tests use."""

import os
from pathlib import Path

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECOND_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROOT = Path(__file__).parent.parent


def unavailable(reason):
    """Skip a test that lacks something, except under CI, where everything must be there."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def public_data(name):
    path = Path(os.environ.get("WARMSLOT_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        unavailable(f"{name} is missing: point WARMSLOT_TEST_DATA at the public data")
    return path


def real_template(name):
    path = ROOT / ".templates" / f"{name}.jinja"
    if not path.exists():
        unavailable(f"{path} is missing: run make install")
    return path.read_text()


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BOTH_ENGINES = ["torch", pytest.param("vllm", marks=pytest.mark.vllm)]
