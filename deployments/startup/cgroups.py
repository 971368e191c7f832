"""The limits that Linux's control groups, of version 1 or 2, set on this process."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")
_NO_LIMIT = 2**62  # Version 1 writes "unlimited" as a number just below 2**63.


def cpu_limit(proc: Path = _PROC) -> float:
    """Return the quota in cores, or infinity."""
    limits = [math.inf]
    for folder in _folders("cpu", proc):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0 and period > 0:  # Version 1's "unlimited" is -1.
                limits.append(quota / period)
    return min(limits)


def memory_limit(proc: Path = _PROC) -> float:
    """Return the limit in bytes, or infinity."""
    limits = [
        limit
        for folder in _folders("memory", proc)
        for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes")
        if 0 < limit < _NO_LIMIT
    ]
    return min(limits, default=math.inf)


def _folders(controller: str, proc: Path) -> Iterator[Path]:
    """Yield our group's folder and those above it, since each of their limits applies."""
    groups: dict[str, PurePosixPath] = {}  # by controller; version 2 has one, with an empty name
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _read(proc / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind == "cgroup2":
            group = groups.get("")
        elif kind == "cgroup" and controller in options.split(","):
            group = groups.get(controller)
        else:
            continue
        # A container's mount starts at its own group, which the kernel may name differently.
        inside = group.relative_to(root) if group and group.is_relative_to(root) else Path()
        yield from (Path(mount_point, part) for part in (inside, *inside.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    try:
        return [int(word) for name in names for word in _read(folder / name).split()]
    except ValueError:  # Version 2's "unlimited" is "max".
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
