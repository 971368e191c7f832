"""A Ray for this process alone: it reports nothing, probes nothing and stays on loopback."""

import logging
import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants

from deployments.config import StartupError
from deployments.startup.ray_home import ray_home, variables_for
from deployments.startup.ray_output import forward_output, prepare_output
from deployments.startup.watchdog import Watchdog

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray from asking a public DNS server for the node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_worker_niceness": "0",  # By default the engines would yield to every other program.
    "RAY_health_check_failure_threshold": "3",  # The GCS gives up on a frozen raylet in 40 s.
    # Workers that are started in advance lack the job's environment, and would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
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

_START_SECONDS = 240
_GCS_SILENT_SECONDS = 45


@contextmanager
def private_ray(num_cpus: int | None = None) -> Iterator[Watchdog]:
    """Run Ray under a watchdog, which expects this process to exit soon after the block."""
    with ray_home() as home:
        watchdog = Watchdog(home)
        try:
            too_slow = f"Ray did not start within {_START_SECONDS} s"
            watchdog.expect(too_slow, _START_SECONDS)
            _start(home, num_cpus)
            watchdog.cancel(too_slow)
            watch_node(watchdog)
            yield watchdog
        finally:
            watchdog.release()
            ray.shutdown()


def _start(home: Path, num_cpus: int | None) -> None:
    """Ray's own services get the temporary home. Its workers, which run our code, get the real."""
    real_home = str(Path.home())
    os.environ.pop("RAY_AUTH_TOKEN", None)  # It would take the place of ours.
    os.environ["PYTHONUSERBASE"] = site.getuserbase()  # where `pip install --user` puts packages
    os.environ.update(ENVIRONMENT | variables_for(home), HOME=str(home))
    ray_constants.ENABLE_RAY_CLUSTER = False  # It read the variable when it was imported.
    prepare_output()
    try:
        ray.init(
            address="local",
            namespace="serve",
            num_cpus=num_cpus,
            include_dashboard=False,
            object_store_memory=256 * 2**20,  # Nothing of ours passes through it.
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": real_home}},
        )
    except Exception as error:  # Ray raises many unrelated kinds.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"Ray could not start: {reason}") from None
    finally:
        os.environ["HOME"] = real_home
    forward_output()


def watch_node(watchdog: Watchdog) -> None:
    """Catch a GCS or a raylet that is frozen. The watchdog sees for itself if one has died."""

    def gcs_answers() -> bool:
        if not any(node["Alive"] for node in ray.nodes()):
            watchdog.expect("Ray's raylet has stopped answering", 0)
        return True

    watchdog.probe(gcs_answers, "Ray's GCS has not answered", _GCS_SILENT_SECONDS)
