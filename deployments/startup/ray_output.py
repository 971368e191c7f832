"""What a local server's output gets from Ray: all that our processes write, and no notices."""

import os
import re
import sys
from typing import Any

from ray._private import ray_logging

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_HANDLER = "ray_print_logs"  # Ray removes the handler of this name when it shuts down.


def prepare_output() -> None:
    """Call this before Ray starts."""
    # Lines that differ only in their numbers, as the request log's do, would count as repeats.
    ray_logging.RAY_DEDUP_LOGS = False  # type: ignore[attr-defined]
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        os.environ["RAY_COLOR_PREFIX"] = "0"
    os.environ["RAY_SERVE_SLOW_STARTUP_WARNING_S"] = "600"  # Loading a model takes its time.
    # Serve's controller calls a deprecated function of Ray's.
    filters = ["ignore:This API is deprecated", os.environ.get("PYTHONWARNINGS")]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def forward_output() -> None:
    """Call this once Ray has started, to print its processes' lines in Ray's place."""
    dispatcher = ray_logging.global_worker_stdstream_dispatcher
    dispatcher.remove_handler(_HANDLER)
    dispatcher.add_handler(_HANDLER, print_batch)


def print_batch(batch: dict[str, Any]) -> None:
    source = str(batch["pid"])
    if source == "autoscaler":  # It gives advice on clusters.
        return
    if name := batch.get("actor_name"):
        source = f"{name} pid={source}"
    stream = sys.stderr if batch["is_err"] else sys.stdout
    text = "".join(f"({source}) {line}\n" for line in batch["lines"])
    stream.write(text if stream.isatty() else _COLOUR.sub("", text))  # vLLM colours its own.
    stream.flush()
