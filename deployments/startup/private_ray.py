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
    # Ray's defaults watch a large cluster, and would take a seventh of a core from the engines.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # Look for new log files only now and then.
    "LOG_NAME_UPDATE_INTERVAL_S": "1",
    "AUTOSCALER_UPDATE_INTERVAL_S": "60",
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
