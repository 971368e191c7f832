"""Disks that are full, read-only or broken."""

import errno
import os
import sqlite3
import tempfile
from pathlib import Path

import pytest

from cache.tiers import disk, folder
from cache.tiers.folder_index import FolderIndex
from tests.cache.tiers.disks import chain, files_in, keys_in, keys_of, put


def fail(code):
    raise OSError(code, os.strerror(code))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def shrink_disk(monkeypatch, path, num_files, code=errno.ENOSPC):
    write_chunk = disk.write_chunk

    def write(*args):
        write_chunk(*args)
        if len(files_in(path)) > num_files:
            fail(code)

    monkeypatch.setattr(disk, "write_chunk", write)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_disk_smaller_than_the_limit_evicts(open_disk, monkeypatch, tmp_path, caplog, code):
    shrink_disk(monkeypatch, tmp_path, 5, code)
    replica = open_disk(100)
    for word in ("AB", "CD", "EF", "GH", "IJ"):
        assert replica.save(word) == [True, True]
    assert replica.keys == keys_of("E", "GH", "IJ")
    assert (len(files_in(tmp_path)), replica.num_evicted, len(warnings(caplog))) == (5, 5, 1)


def test_a_disk_that_was_full_is_tried_again(open_disk, monkeypatch, tmp_path):
    replica = open_disk(100)
    with monkeypatch.context() as patch:
        shrink_disk(patch, tmp_path, 2)
        replica.save("ABC")
    replica.save("xyz")
    assert replica.keys == keys_of("xy")
    replica.disk.folder._ceiling_ends -= folder._RETRY_SECONDS
    replica.save("xyz")
    assert replica.keys == keys_of("xyz")


@pytest.mark.parametrize("has_index", [False, True], ids=["at start", "while running"])
@pytest.mark.parametrize("code", [sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE])
def test_an_index_without_space_gets_some(open_disk, monkeypatch, tmp_path, code, has_index):
    """SQLite gives the second code for a full quota."""
    words, commit = ["ABCDEFGHIJ", "klmnopqrst"], FolderIndex._commit

    def commit_if_there_is_space(index, before):
        if index.path and index.state != before and len(files_in(tmp_path)) >= 20:
            error = sqlite3.OperationalError("no space")
            error.sqlite_errorcode = code
            raise error
        commit(index, before)

    for until, word in enumerate(words):
        put(tmp_path, word, until)
    replica = open_disk() if has_index else None
    monkeypatch.setattr(FolderIndex, "_commit", commit_if_there_is_space)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: fail(errno.EDQUOT))
    replica = replica or open_disk()
    assert replica.save("x") == [True]
    assert replica.keys == keys_in(tmp_path) >= keys_of(words[1], "x")
    assert any(replica.keys & keys_of(words[0]) == keys_of(words[0][:n]) for n in range(10))


def make_read_only(patch, with_index):
    """Permissions would not stop root."""

    def guard(owner, name, writes=lambda *args: True):
        original = getattr(owner, name)

        def guarded(path, *args, **options):
            if writes(*args) and (with_index or ".index" not in str(path)):
                fail(errno.EROFS)
            return original(path, *args, **options)

        patch.setattr(owner, name, guarded)

    guard(os, "open", lambda flags, *mode: flags & (os.O_WRONLY | os.O_RDWR))
    guard(os, "utime")
    guard(Path, "unlink")
    guard(Path, "mkdir")


@pytest.mark.parametrize("index", ["none", "read-only", "writable"])
def test_a_read_only_folder_is_still_read(open_disk, monkeypatch, tmp_path, caplog, index):
    put(tmp_path, "ABC")
    if index != "none":
        open_disk().disk.close()
    with monkeypatch.context() as patch:
        make_read_only(patch, with_index=index != "writable")
        replica = open_disk(2)  # It cannot even shrink the folder.
        assert replica.keys == keys_of("ABC")
        replica.disk.touch([(chain("A")[0].key, 0)])
        assert replica.save("x") == [False]
        assert all(map(replica.serves, chain("ABC")))
        assert not replica.disk.clear().result()
        assert replica.keys == keys_of("ABC")
    assert len(warnings(caplog)) == 1
    replica.disk.folder._reopen_at -= folder._RETRY_SECONDS
    assert replica.save("x") == [True]
    assert replica.keys == keys_in(tmp_path) == keys_of("A", "x")


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), MemoryError(), ValueError()])
def test_no_error_ends_the_thread_or_leaves_a_file(open_disk, monkeypatch, tmp_path, caplog, error):
    def refuse(*args):
        raise error

    replica = open_disk()
    replica.save("A")
    with monkeypatch.context() as patch:
        patch.setattr(disk, "write_chunk", refuse)
        assert replica.save("x") + replica.save("y") == [False, False]
    assert replica.save("z") == [True]
    assert replica.keys == keys_of("A", "z") and len(files_in(tmp_path)) == 2
    assert (replica.counts["dropped"], len(warnings(caplog))) == (2, 1)
    assert not replica.disk.writing
