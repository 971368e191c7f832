import math

import pytest

from deployments.startup import cgroups, machine

V1 = [("cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"), ("memory", "cgroup cgroup rw,memory")]
V2 = [("", "cgroup2 cgroup2 rw,nsdelegate")]
HYBRID = [*V1, ("cpuset", "cgroup cgroup rw,cpuset"), ("unified", "cgroup2 cgroup2 rw")]
UNLIMITED = 9223372036854771712


def v1(folder, quota, memory):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100_000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def v2(folder, quota, memory):
    return {f"{folder}/cpu.max": f"{quota} 100000", f"{folder}/memory.max": memory}


@pytest.mark.parametrize(
    ("mounts", "root", "group", "files", "limits"),
    [
        (V2, "/", "/", v2(".", 150_000, 4096), (1.5, 4096)),
        (V2, "/", "/", v2(".", "max", "max"), (math.inf, math.inf)),
        (V2, "/", "/a/b", v2("a", 200_000, 8192) | v2("a/b", "max", 4096), (2, 4096)),
        (V2, "/", "/a", v2("a/b", 100_000, 1) | v2("c", 100_000, 1), (math.inf, math.inf)),
        (V1, "/", "/", v1(".", -1, UNLIMITED), (math.inf, math.inf)),
        (V1, "/", "/a/b", v1("a", 400_000, 4096) | v1("a/b", 50_000, UNLIMITED), (0.5, 4096)),
        (V1, "/docker/x", "/docker/x", v1(".", 200_000, 4096), (2, 4096)),
        (V1, "/docker/x", "/docker/x/a", v1(".", -1, 8192) | v1("a", 100_000, 4096), (1, 4096)),
        (V1, "/docker/x", "/", v1(".", 200_000, 4096), (2, 4096)),
        (HYBRID, "/", "/a", v1("a", 300_000, 4096), (3, 4096)),
    ],
)
def test_the_tightest_limit_above_us_applies(tmp_path, mounts, root, group, files, limits):
    top = tmp_path / "fs"
    for name, value in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{value}\n")
    names = [name.replace("unified", "") for name, _ in mounts]
    (tmp_path / "cgroup").write_text("".join(f"1:{name}:{group}\n" for name in names))
    lines = [f"37 36 0:33 {root} {top / name} rw shared:9 - {kind}\n" for name, kind in mounts]
    (tmp_path / "mountinfo").write_text("".join(["1 0 8:1 / / rw - ext4 /dev/a rw\n", *lines]))
    assert (cgroups.cpu_limit(tmp_path), cgroups.memory_limit(tmp_path)) == limits


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    assert cgroups.cpu_limit(tmp_path) == cgroups.memory_limit(tmp_path) == math.inf


def test_the_machine_heeds_the_limits_and_keeps_one_core(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0.5)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 4096)
    assert (machine.count_cores(), machine.free_memory()) == (1, 4096)
