"""What this machine, or the container on it, has to offer."""

import gc
import os
import socket
from pathlib import Path

import psutil

from deployments.startup import cgroups


def count_cores() -> int:
    """Count the physical cores that we may use. Hyperthreads only slow matrix products down."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, int(min(cores, cgroups.cpu_limit())))


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, cgroups.memory_limit()))


def freeze_heap() -> None:
    """Keep all that start-up has loaded out of later garbage collections.

    Going through torch's and transformers' objects would pause every stream for half a second. It
    also collects less often, since each time it goes through the objects of running requests.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def identify_folder(path: Path) -> tuple[str, Path]:
    """Return something that is equal for the processes that share a folder."""
    return socket.gethostname(), path.resolve()
