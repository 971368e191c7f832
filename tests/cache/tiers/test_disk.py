import errno
import os
import shutil
import stat
import time

import pytest

from cache.keys import shorten
from cache.tiers import disk
from cache.tiers.chunk_file import HEADER_BYTES, DamagedChunkError, read_chunk, write_chunk
from router.index import ReplicaIndex
from tests.cache.tiers.disks import files_in
from tests.toy import ToyReplica, letters

FILE_BYTES = HEADER_BYTES + 64


@pytest.fixture
def start(tmp_path):
    replicas = []

    def start(num_files=100, folder=tmp_path, **options):
        replica = ToyReplica(chunk_size=16, disk=(num_files * FILE_BYTES, folder), **options)
        replica.now = time.monotonic()
        replicas.append(replica)
        replica.store.disk.flush()  # However slow the machine is, the folder is now known.
        return replica

    yield start
    for replica in replicas:
        replica.store.close()


def indexed(replica):
    replica.store.disk.flush()
    index = ReplicaIndex("replica")
    index.apply(replica.state.update(None, replica.scheduler.load(), 0), 0)
    return set(index.disk)


def test_a_restart_finds_the_chunks_and_tells_the_router(start, tmp_path):
    start().run(letters("ABC"))
    again = start()
    assert indexed(again) == set(shorten(again.hasher.hash(letters("ABC"))))
    assert again.found(letters("ABCD")) == {"disk": 48}
    assert again.metric("kv_saves_total", tier="disk") == 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in files_in(tmp_path)} == {0o600}


def test_the_folder_keeps_to_its_limit_over_restarts(start, tmp_path):
    for restart, limit in enumerate([8, 8, 4]):
        replica = start(limit)
        replica.now += restart
        for number in range(6):
            assert sum(path.stat().st_size for path in files_in(tmp_path)) <= limit * FILE_BYTES
            replica.run([100 * restart + number] * 64)
        assert len(files_in(tmp_path)) == limit
        assert replica.metric("kv_evictions_total", tier="disk") >= 16


def test_a_shared_folder_has_one_limit_and_an_eviction_is_news_to_all(start, tmp_path):
    first, second = start(4), start(4)
    first.run(letters("ABCD"))
    assert indexed(second) == set(shorten(first.hasher.hash(letters("ABCD"))))
    second.now += 1
    second.run(letters("xy"))
    kept = {*first.hasher.hash(letters("AB")), *first.hasher.hash(letters("xy"))}
    assert indexed(first) == indexed(second) == set(shorten(kept))
    assert [r.metric("kv_evictions_total", tier="disk") for r in (first, second)] == [0, 2]


@pytest.mark.parametrize(("slots", "found"), [(8, {"disk": 64}), (0, {})])
def test_leased_chains_leave_the_disk_last(start, slots, found):
    replica = start(6, slots=slots)
    for word in ("ABC", "ABCD", "wwww", "xxxx", "yyyy"):
        replica.now += 1
        replica.run(letters(word))
    assert start(6).found(letters("ABCDE")) == found


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: os.truncate(path, FILE_BYTES - 1),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"),
    ],
    ids=["deleted", "cut", "flipped"],
)
def test_a_damaged_chunk_is_counted_recomputed_and_saved_again(start, tmp_path, damage):
    start().run(letters("ABC"))
    replica = start()
    damage(next(tmp_path.glob("*-1.wskv")))
    assert replica.found(letters("ABCD"), 5) == {"disk": 16}
    assert replica.metric("kv_load_failures_total", tier="disk") == 1
    assert start().found(letters("ABCD")) == {"disk": 48}


def test_no_byte_of_a_file_can_change_unnoticed(tmp_path):
    path, identity = tmp_path / "chunk", (b"f" * 32, b"k" * 16, 4)
    with path.open("wb") as file:
        write_chunk(file.fileno(), *identity, memoryview(b"payload!"))
    whole, payload = path.read_bytes(), memoryview(bytearray(8))
    read_chunk(path, *identity, payload)
    assert payload == b"payload!"
    flips = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in [*flips, whole + b"\0", b""]:
        path.write_bytes(damaged)
        with pytest.raises(DamagedChunkError):
            read_chunk(path, *identity, payload)


def test_only_our_own_files_are_removed(start, tmp_path):
    foreign = {tmp_path / name for name in ("notes.txt", "a.wskv", "b.partial")}
    for path in foreign:
        path.write_bytes(bytes(10_000))
    (tmp_path / f"{'0' * 16}-{'0' * 64}-0.wskv.partial").write_text("left by a crash")
    replica = start(2)
    for word in ("AB", "CD"):
        replica.run(letters(word))
    assert len(files_in(tmp_path) - foreign) == 2
    assert replica.store.clear()
    assert files_in(tmp_path) == foreign
    assert not indexed(replica)


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS, "vanished"])
def test_a_failing_folder_costs_hits_and_one_warning(start, tmp_path, monkeypatch, caplog, fault):
    def refuse(*args):
        raise OSError(fault, os.strerror(fault))

    replica = start(folder=tmp_path / "volume" / "kv")
    replica.run(letters("AB"))
    if fault == "vanished":
        shutil.rmtree(tmp_path / "volume")
    else:
        monkeypatch.setattr(disk, "write_chunk", refuse)
    for word in ("CD", "EF", "CDE"):
        replica.pool.evict(64)
        assert replica.run(letters(word)) == 0
    assert len(caplog.records) == 1
    assert replica.metric("kv_dropped_saves_total", tier="disk") >= 3
    assert not replica.store.frames.references


def test_a_full_write_queue_drops_saves_and_counts_them(start, monkeypatch):
    replica = start()
    monkeypatch.setattr(replica.store.disk, "flush", lambda: None)
    with replica.store.disk.folder.locked():  # As if the disk had stalled.
        replica.run(range(16 * 20))
    replica.store.close()
    assert replica.metric("kv_saves_total", tier="disk") == 16
    assert replica.metric("kv_dropped_saves_total", tier="disk") == 4


def test_evicting_another_models_chunk_leaves_ours_of_the_same_prompt_indexed(start, tmp_path):
    replica = start(2)
    [key] = replica.hasher.hash(letters("A"))
    foreign = tmp_path / f"{'f' * 16}-{key.hex()}-0.wskv"
    foreign.write_bytes(bytes(FILE_BYTES))
    os.utime(foreign, (0, 0))
    index = ReplicaIndex("replica")
    for word in "AB":
        replica.run(letters(word))
        index.apply(replica.state.update(index.seq, replica.scheduler.load(), 0), 0)
    assert not foreign.exists()
    assert set(index.disk) == set(shorten([key, *replica.hasher.hash(letters("B"))]))
