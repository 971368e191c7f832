"""Replicas that write to one folder at the same time."""

import fcntl
import os
import threading
import time

import pytest

from cache.tiers import disk, folder_writer
from cache.tiers.folder_index import INDEX_FILE
from tests.cache.tiers.disks import FILE_BYTES, chain, files_in, keys_in, keys_of, path_of


def test_replicas_write_side_by_side_and_a_write_in_progress_counts(open_disk, stall, tmp_path):
    slow, quick = open_disk(3), open_disk(3)
    reached, go_on = stall(disk, "write_chunk")
    writing = slow.begin(chain("A")[0])
    reached.wait()
    for word in "wxyz":
        assert quick.save(word) == [True]
    assert quick.keys == keys_of("y", "z")
    assert (len(files_in(tmp_path)), quick.disk.folder.num_bytes) == (3, 3 * FILE_BYTES)
    go_on.set()
    assert writing.result()
    assert slow.keys == quick.keys == keys_in(tmp_path) == keys_of("A", "y", "z")


def test_a_victims_blocks_are_freed_after_the_lock_is_released(open_disk, monkeypatch, tmp_path):
    replica, close, was_unlocked = open_disk(1), os.close, []
    replica.save("A")

    def watch(descriptor):
        if os.fstat(descriptor).st_nlink == 0:
            folder = os.open(tmp_path, os.O_RDONLY)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            close(folder)
            was_unlocked.append(True)
        close(descriptor)

    monkeypatch.setattr(os, "close", watch)
    assert replica.save("B") == was_unlocked == [True]


def test_a_head_that_a_peer_is_writing_is_waited_for(open_disk, stall, monkeypatch):
    monkeypatch.setattr(folder_writer, "_PEER_SECONDS", 3600)
    first, second = open_disk(), open_disk()
    reached, go_on = stall(disk, "write_chunk")
    first.begin(chain("A")[0])
    reached.wait()
    has_waited, try_again = stall(folder_writer, "reap", skip=1)
    writes = [second.begin(chunk) for chunk in chain("AB")]
    has_waited.wait()
    go_on.set()
    try_again.set()
    assert all(write.result() for write in writes)
    assert second.keys == keys_of("AB")
    assert first.counts == second.counts == {"saved": 1}


def test_a_stuck_peer_costs_only_the_chunk_that_it_is_writing(open_disk, stall, monkeypatch):
    monkeypatch.setattr(folder_writer, "_PEER_SECONDS", 0)
    stuck, other = open_disk(), open_disk()
    reached, _ = stall(disk, "write_chunk")
    stuck.begin(chain("A")[0])
    reached.wait()
    assert other.save("A") + other.save("xy") == [False, True, True]
    assert other.keys == keys_of("xy")


def test_a_tail_whose_head_is_evicted_during_its_write_is_not_kept(open_disk, stall, tmp_path):
    slow, quick = open_disk(2), open_disk(2)
    slow.save("A")
    reached, go_on = stall(disk, "write_chunk")
    writing = slow.begin(chain("AB")[1])
    reached.wait()
    quick.save("x")
    go_on.set()
    writing.result()
    assert files_in(tmp_path) == {path_of(tmp_path, chain("x")[0])}
    assert slow.disk.folder.num_bytes == FILE_BYTES


def test_a_tail_follows_a_head_that_is_saved_anew_during_its_write(open_disk, stall, tmp_path):
    slow, quick = open_disk(2), open_disk(2)
    slow.save("A", lease=5000)
    head, tail = chain("AB")
    reached, go_on = stall(disk, "write_chunk")
    writing = slow.begin(tail, lease=5000)
    reached.wait()
    path_of(tmp_path, head).unlink()
    quick.save("A")
    go_on.set()
    writing.result()
    quick.save("x")
    assert quick.keys == keys_of("A", "x")


def test_a_touch_never_lifts_a_tail_above_its_head(open_disk, small_pages, tmp_path):
    replica, chunks = open_disk(), chain("ABCDEFG")
    replica.save("ABCDEFG")
    path_of(tmp_path, chunks[5]).unlink()
    now = time.monotonic()
    replica.disk.touch([(chunk.key, now + 1000 * (1 + chunk.start)) for chunk in chunks])
    replica.disk.flush()
    *heads, orphan = [path_of(tmp_path, c).stat().st_mtime for c in (*chunks[:5], chunks[6])]
    assert len(set(heads)) == 1 and heads[0] > orphan + 999


def test_a_use_by_one_replica_saves_a_chunk_from_another(open_disk):
    first, second = open_disk(2), open_disk(2)
    first.save("A")
    first.save("B")
    first.disk.touch([(chain("A")[0].key, time.monotonic())])
    first.disk.flush()
    second.save("C")
    assert first.keys == keys_of("A", "C")


@pytest.mark.parametrize("lost", ["index", "partial"])
def test_a_write_that_loses_its_reservation_is_dropped(open_disk, stall, tmp_path, caplog, lost):
    slow, quick = open_disk(2), open_disk(2)
    reached, go_on = stall(disk, "write_chunk")
    writing = slow.begin(chain("A")[0])
    reached.wait()
    (tmp_path / INDEX_FILE if lost == "index" else next(tmp_path.glob("*.partial"))).unlink()
    quick.save("xy")
    assert len(files_in(tmp_path)) == 2
    go_on.set()
    assert not writing.result()
    assert slow.keys == keys_of("xy")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_replica_that_the_change_log_has_left_behind_catches_up(open_disk, small_pages):
    busy, idle = open_disk(10), open_disk(10)
    idle.save("ABCDEFGHIJ")
    idle.disk.flush()
    for word in ("klmnopq", "rstuvwxyz"):
        busy.save(word)
    busy.disk.flush()
    with busy.disk.folder.locked():
        assert keys_in(busy.disk.folder.path) == keys_of("k", "rstuvwxyz")
    assert idle.keys == keys_of("k", "rstuvwxyz")
    assert idle.num_evicted == 0


def test_a_failed_read_does_not_delete_what_a_peer_has_saved_since(open_disk, stall, tmp_path):
    reader, writer = open_disk(), open_disk()
    reached, go_on = stall(disk.DiskTier, "_upkeep")
    assert not reader.serves(chain("A")[0])
    reached.wait()
    writer.save("AB")
    go_on.set()
    assert reader.keys == keys_in(tmp_path) == keys_of("AB")


def test_an_idle_replica_learns_of_anothers_save_unasked(open_disk, monkeypatch):
    monkeypatch.setattr(disk, "_REFRESH_SECONDS", 0.01)
    idle, has_heard = open_disk(), threading.Event()
    idle.log.listeners.append(lambda event: has_heard.set())
    open_disk().save("A")
    has_heard.wait()
    assert set(idle.disk.keys) == keys_of("A")
