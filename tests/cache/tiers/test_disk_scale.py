"""Nothing that the disk tier does for a chunk grows with the folder. Work is counted, not timed."""

import os
import pickle
import random
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing

import pytest

from cache.events import Removed, Stored
from cache.tiers import disk
from cache.tiers.folder_index import INDEX_FILE
from cache.tiers.key_set import KeySet
from tests.cache.tiers.disks import MODEL, Replica, chain, keys_of, put


@pytest.fixture
def work(monkeypatch):
    """Count the disk threads' lines of Python, SQLite's instructions, and walks over everything."""
    counts, attempt, connect = Counter(), disk.DiskTier._attempt, sqlite3.connect

    def trace(frame, event, argument):
        counts["lines"] += 1
        return trace if "cache/tiers" in frame.f_code.co_filename else None

    def traced(*args):
        sys.settrace(trace if "lines" in counts else None)
        try:
            return attempt(*args)
        finally:
            sys.settrace(None)

    def counting(*args, **options):
        db = connect(*args, **options)
        db.set_trace_callback(lambda _: db.set_progress_handler(step, "lines" in counts))
        return db

    def step():
        counts["instructions"] += 1

    def count_walks(owner, name):
        walk = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update(["walks"]) or walk(*args))

    monkeypatch.setattr(disk, "_REFRESH_SECONDS", 3600)
    monkeypatch.setattr(disk.DiskTier, "_attempt", traced)
    monkeypatch.setattr(sqlite3, "connect", counting)
    for owner, name in [(os, "scandir"), (os, "listdir"), (KeySet, "__iter__")]:
        count_walks(owner, name)
    return counts


def pad_index(folder, num_chunks):
    """Add empty chunks that are kept for ever. Nothing should look for their files."""
    rng = random.Random(0)
    keys = sorted(rng.randbytes(32) for _ in range(num_chunks))
    with closing(sqlite3.connect(folder / INDEX_FILE)) as db, db:
        rows = [(bytes.fromhex(MODEL), key, 2**62) for key in keys]
        db.executemany("INSERT INTO chunks VALUES (?, ?, 0, 0, ?)", rows)
        db.execute("UPDATE state SET epoch = 1")


def test_a_save_a_touch_and_a_refresh_cost_the_same_at_every_size(tmp_path, work):
    costs = []
    for size in (1000, 10_000, 100_000):
        writer, follower = (Replica(tmp_path / str(size), 4) for _ in range(2))
        with closing(writer.disk), closing(follower.disk):
            writer.disk.flush()
            follower.disk.flush()
            writer.save("wxyz")
            pad_index(tmp_path / str(size), size)
            assert len(writer.keys) == len(follower.keys) == size + 4
            work.clear()
            work["lines"] = 0
            writer.save("ABC")
            writer.disk.touch([(chunk.key, time.monotonic() + 60) for chunk in chain("ABC")])
            writer.disk.flush()
            follower.disk.flush()
            costs.append(work.copy())
            work.clear()
            assert writer.num_evicted == 3 and follower.keys >= keys_of("ABC")
    for cost in costs:
        assert cost["walks"] == 0
        for kind in ("lines", "instructions"):
            assert 0 < cost[kind] == pytest.approx(costs[0][kind], rel=0.05)


def test_the_replica_hears_of_a_large_folder_a_page_at_a_time(open_disk, small_pages, tmp_path):
    put(tmp_path, "ABCDEFGHIJKLMNOPQRST")
    replica = open_disk(20)
    other = open_disk(10)
    assert replica.keys == keys_of("ABCDEFGHIJ")
    assert replica.disk.clear().result() and not other.keys
    news = [e for e in replica.events + other.events if isinstance(e, Stored | Removed)]
    assert max(len(event.hashes) for event in news) == 4


def test_a_snapshot_reads_no_key_and_does_not_change(open_disk, monkeypatch):
    replica = open_disk(3)
    replica.save("ABC")
    with monkeypatch.context() as patch:
        patch.delattr("cache.tiers.key_set.chain")  # the only way to all the keys
        [snapshot] = replica.log.snapshot()
    replica.save("xy")
    assert replica.keys == keys_of("A", "xy")
    sent = pickle.loads(pickle.dumps(snapshot.hashes))
    assert type(sent) is list and len(snapshot.hashes) == 3
    assert set(sent) == set(snapshot.hashes) == keys_of("ABC")


def test_the_change_log_is_trimmed(open_disk, small_pages, tmp_path):
    replica = open_disk(1)
    for word in "ABCDEFGHIJKLMNOPQRST":
        replica.save(word)
    with closing(sqlite3.connect(tmp_path / INDEX_FILE)) as db:
        assert db.execute("SELECT count(*) FROM changes").fetchone()[0] <= 8 + 4
