"""The files are the truth, whatever happens to their index."""

import os
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest

from cache.tiers import disk, folder_scan
from cache.tiers.folder import Folder
from cache.tiers.folder_index import INDEX_FILE
from tests.cache.tiers.disks import FILE_BYTES, chain, files_in, keys_in, keys_of, path_of, put


def execute(index, script):
    with closing(sqlite3.connect(index)) as db:
        db.executescript(script)


def overwrite(index, offset, data):
    with index.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
        os.pwrite(file.fileno(), b"news", 24)  # SQLite keeps its cache until this counter changes.


DAMAGE = {
    "lost": lambda index, old: index.unlink(),
    "lost with its folder": lambda index, old: shutil.rmtree(index.parent),
    "emptied": lambda index, old: os.truncate(index, 0),
    "truncated": lambda index, old: os.truncate(index, 5000),
    "garbage": lambda index, old: index.write_bytes(b"garbage!" * 4096),
    "scrambled": lambda index, old: overwrite(index, 4096, b"\xa5" * 20_000),
    "unknown write version": lambda index, old: overwrite(index, 18, b"\x07"),
    "stale": lambda index, old: index.write_bytes(old),
    "without totals": lambda index, old: execute(index, "DELETE FROM state"),
    "wrong types": lambda index, old: execute(index, "UPDATE chunks SET model = '../../x'"),
}


@pytest.mark.parametrize("is_running", [False, True], ids=["at start", "while running"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_index_is_rebuilt(open_disk, tmp_path, caplog, damage, is_running):
    replica, index = open_disk(4), tmp_path / INDEX_FILE
    replica.save("wxyz")
    old = index.read_bytes()
    replica.save("AB")
    replica.save("CD")
    if not is_running:
        replica.disk.close()
    DAMAGE[damage](index, old)
    if not is_running:
        replica = open_disk(4)
    assert replica.keys == keys_of("AB", "CD")
    assert replica.save("E") == [True]
    assert replica.keys == keys_in(tmp_path) == keys_of("A", "CD", "E")
    assert replica.disk.folder.num_bytes == 4 * FILE_BYTES
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_wrong_total_is_found_by_a_scan(open_disk, tmp_path):
    open_disk().save("AB")
    execute(tmp_path / INDEX_FILE, "UPDATE state SET num_bytes = 5")
    assert open_disk().disk.folder.num_bytes == 2 * FILE_BYTES


def test_a_folder_without_an_index_opens_whole_and_in_order(open_disk, small_pages, tmp_path):
    words = ["ABCDE", "fghij", "KLMNO"]
    for until, word in enumerate(words):
        put(tmp_path, word, until)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files_in(tmp_path)}
    replica = open_disk(15)
    assert replica.keys == keys_of(*words)
    assert all(replica.serves(chunk) for word in words for chunk in chain(word))
    assert before == {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in files_in(tmp_path)}
    assert open_disk(7).keys == keys_in(tmp_path) == keys_of("fg", "KLMNO")


def test_files_that_someone_adds_or_deletes_are_noticed(open_disk, small_pages, tmp_path):
    first, second = open_disk(12), open_disk(12)
    first.save("ABCDEFGH")
    path_of(tmp_path, chain("ABCDEFGH")[-1]).unlink()
    assert first.keys == second.keys == keys_of("ABCDEFG")
    put(tmp_path, "stuvwxyz")
    assert second.keys == first.keys == keys_in(tmp_path) == keys_of("ABCDEFG", "stuvw")


def test_a_change_in_the_same_tick_as_our_own_is_noticed(open_disk, tmp_path):
    replica = open_disk()
    replica.save("A")
    tick = path_of(tmp_path, chain("A")[0]).stat().st_ctime_ns  # of the rename
    put(tmp_path, "x")
    os.utime(tmp_path, ns=(tick, tick))
    assert replica.keys == keys_of("A", "x")


def test_a_change_that_leaves_no_trace_is_found_in_time(open_disk, tmp_path, monkeypatch):
    replica = open_disk()
    before = tmp_path.stat().st_mtime_ns
    put(tmp_path, "x")
    os.utime(tmp_path, ns=(before, before))
    assert not replica.keys
    execute(tmp_path / INDEX_FILE, "UPDATE state SET scanned_at = scanned_at - 3601")
    assert replica.keys == keys_of("x")


def test_a_files_own_time_overrules_the_index(open_disk, tmp_path):
    replica = open_disk(2)
    replica.save("A")
    replica.save("B")
    os.utime(path_of(tmp_path, chain("A")[0]), (2**33, 2**33))
    replica.save("C")
    assert replica.keys == keys_of("A", "C")


def test_the_index_is_private(open_disk, tmp_path):
    umask = os.umask(0)
    try:
        open_disk().save("A")
    finally:
        os.umask(umask)
    folder = tmp_path / INDEX_FILE.parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()] == [0o600] * 2


def test_what_only_looks_like_ours_is_left_alone(open_disk, tmp_path):
    folder, link = (path_of(tmp_path, chunk) for chunk in chain("xy"))
    notes = tmp_path / INDEX_FILE.with_name("notes.txt")
    folder.mkdir()
    notes.parent.mkdir()
    notes.write_text("mine")
    link.symlink_to(notes)
    replica = open_disk(1)
    replica.save("A")
    assert replica.keys == keys_of("A")
    assert replica.disk.clear().result()
    assert files_in(tmp_path) == {folder, link} and notes.exists()


def test_clearing_leaves_no_file_and_no_key(open_disk, small_pages, tmp_path):
    replica, other = open_disk(), open_disk()
    replica.save("ABCDEFGHIJ")
    assert other.keys
    put(tmp_path, "mnopqrstuvwxyz")
    assert replica.disk.clear().result()
    assert not files_in(tmp_path) and not replica.keys and not other.keys
    kept = b"".join(path.read_bytes() for path in (tmp_path / INDEX_FILE.parent).iterdir())
    assert not any(key in kept for key in keys_of("ABCDEFGHIJ"))
    assert replica.save("A") == [True]


def test_a_small_folder_is_known_when_the_constructor_returns(open_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_START_SECONDS", 3600)
    put(tmp_path, "AB")
    assert set(open_disk(flush=False).disk.keys) == keys_of("AB")


def test_the_start_does_not_wait_for_a_stalled_disk(open_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_START_SECONDS", 0.01)
    put(tmp_path, "AB")
    with Folder(tmp_path, 0).locked():
        replica = open_disk(flush=False)
        assert not replica.disk.keys
    assert replica.keys == keys_of("AB")


@pytest.mark.parametrize("has_index", [False, True])
def test_saves_go_on_during_a_scan_unless_the_index_is_new(
    open_disk, small_pages, stall, tmp_path, monkeypatch, has_index
):
    put(tmp_path, "ABCDEFGHIJKLMNOPQRST")
    if has_index:
        open_disk(20).disk.close()
    monkeypatch.setattr(disk, "_START_SECONDS", 0)
    reached, go_on = stall(folder_scan, "adopt")
    replica = open_disk(20, flush=False)
    reached.wait()
    writing = replica.begin(chain("x")[0])
    scanned, finish = stall(folder_scan, "adopt", skip=2)
    go_on.set()
    scanned.wait()
    assert writing.done() and writing.result() == has_index
    assert len(files_in(tmp_path)) == 20
    finish.set()
    assert replica.keys == keys_in(tmp_path)


def test_one_replica_scans_for_all(open_disk, small_pages, stall, tmp_path, monkeypatch):
    first, second = open_disk(), open_disk()
    put(tmp_path, "ABCDEFGHIJ")
    reached, go_on = stall(folder_scan.Scanner, "_check_entries")
    first.disk.touch([(b"k" * 32, 0)])
    reached.wait()
    pages = []
    monkeypatch.setattr(folder_scan, "adopt", lambda *args: pages.append(args))
    assert second.save("xy") == [True, True]
    go_on.set()
    assert first.keys == second.keys == keys_of("ABCDEFGHIJ", "xy")
    assert not pages
