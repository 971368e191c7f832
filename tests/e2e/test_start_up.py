"""A start that cannot work ends in one message and a non-zero exit."""

import json
import shutil
import socket
import subprocess

import pytest

from benchmarks.server import free_port, local_command
from tests.resources import ROOT


def failure(**settings):
    command = local_command(**{"port": free_port()} | settings)
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert result.returncode == 1
    [message] = [line for line in result.stderr.splitlines() if line.startswith("warmslot: ")]
    return message


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replcas": 2}, "did you mean 'replicas'"),
        ({"model": "/no/such/folder"}, "'/no/such/folder' is not a folder"),
        ({"max_context": 100_000}, "the model's limit of 8192"),
    ],
)
def test_bad_settings(settings, message):
    assert message in failure(**settings)


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        assert f"port={port}: Address already in use" in failure(port=port)


@pytest.mark.thorough
def test_weights_that_only_a_replica_finds_wanting(model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 31}))
    assert "layers.30" in failure(model=tmp_path, replicas=1)
