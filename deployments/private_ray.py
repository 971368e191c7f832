"""A Ray for this process alone: it reports nothing, probes nothing and stays on loopback."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from huggingface_hub.constants import HF_HOME
from ray._private import ray_constants

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray from asking a public DNS server for the node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_worker_niceness": "0",  # By default the engines would yield to every other program.
}


@contextmanager
def private_ray(num_cpus: int | None = None) -> Iterator[None]:
    with tempfile.TemporaryDirectory(prefix="warmslot-", ignore_cleanup_errors=True) as home:
        # Ray probes cloud metadata addresses unless it finds this file in its home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.setdefault("HF_HOME", HF_HOME)
        os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        os.environ.update(ENVIRONMENT, HOME=home)
        ray_constants.ENABLE_RAY_CLUSTER = False  # It read the variable when it was imported.
        ray.init(
            address="local",
            namespace="serve",
            num_cpus=num_cpus,
            include_dashboard=False,
            object_store_memory=256 * 2**20,  # Nothing of ours passes through it.
            logging_level=logging.WARNING,
        )
        try:
            yield
        finally:
            ray.shutdown()
