import threading

import pytest

from cache.tiers import disk, folder_index, folder_scan
from tests.cache.tiers.disks import Replica


@pytest.fixture
def open_disk(tmp_path, monkeypatch):
    """Start replicas on one folder. An idle one does nothing, so that the test sets the order."""
    monkeypatch.setattr(disk, "_REFRESH_SECONDS", 3600)
    replicas = []

    def open_disk(num_files=100, flush=True):
        replicas.append(Replica(tmp_path, num_files))
        if flush:
            replicas[-1].disk.flush()
        return replicas[-1]

    yield open_disk
    for replica in replicas:
        replica.disk.close()


@pytest.fixture
def small_pages(monkeypatch):
    """Make a dozen files a large folder."""
    for module in ("disk", "disk_keys", "folder_index", "folder_scan", "folder_writer"):
        monkeypatch.setattr(f"cache.tiers.{module}.PAGE", 4)
    monkeypatch.setattr(folder_index, "_MAX_CHANGES", 8)
    monkeypatch.setattr(folder_scan, "_REST", 0)


@pytest.fixture
def stall(monkeypatch, open_disk):
    """Hold up one call of a function. Returns the events `reached`, and `go_on` to set."""
    gates = []

    def stall(owner, name, skip=0):
        reached, go_on, calls = threading.Event(), threading.Event(), []
        original = getattr(owner, name)

        def stalled(*args):
            calls.append(args)
            if len(calls) == skip + 1:
                reached.set()
                go_on.wait()
            return original(*args)

        monkeypatch.setattr(owner, name, stalled)
        gates.append(go_on)
        return reached, go_on

    yield stall
    for gate in gates:
        gate.set()
