"""What this machine, or the container on it, has to offer."""

import os
import socket
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def count_cores() -> int:
    """Count the physical cores that we may use. Hyperthreads only slow matrix products down."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if quota := _read_limit("cpu.max"):
        cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def free_memory() -> int:
    free = psutil.virtual_memory().available
    return min([free, *_read_limit("memory.max")])


def identify_folder(path: Path) -> tuple[str, Path]:
    """Return something that is equal for the processes that share a folder."""
    return socket.gethostname(), path.resolve()


def _read_limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # There is no such file, or it says "max".
        return []
