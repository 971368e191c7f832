"""Read-only memory that the processes of one user on one machine share, under a key.

It is a file in memory with no path, so nothing is left behind however its users end. A process
finds it among the others' open files, which takes Linux. Elsewhere each has a copy of its own.
"""

import contextlib
import fcntl
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from ctypes import CDLL, addressof, c_char, c_int, c_long, c_size_t, c_void_p, get_errno
from pathlib import Path
from typing import IO

_HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Moves memory onto huge pages, from Linux 6.1 on.

Fill = Callable[[IO[bytes]], None]


class SharedMemory:
    """The first process to ask for a key calls `fill`, and the others wait for it."""

    def __init__(self, key: str, fill: Fill) -> None:
        with _open_shared(key, fill) as file:
            self.size = size = os.fstat(file.fileno()).st_size
            # Only whole, aligned huge pages count, and Python cannot choose where a file goes.
            self._pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            reserved = addressof(c_char.from_buffer(self._pages))
            self._start = -reserved % _HUGE_PAGE
            self.address = reserved + self._start
            _map_at(self.address, size, file.fileno())
            weakref.finalize(self, os.close, os.dup(file.fileno()))  # Others find it by that.
        if hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                self._pages.madvise(_MADV_COLLAPSE, self._start, size)

    def read(self, start: int, end: int) -> bytes:
        return self._pages[self._start + start : self._start + end]


def _map_at(address: int, size: int, descriptor: int) -> None:
    call = CDLL(None, use_errno=True).mmap
    call.argtypes, call.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_long), c_void_p
    flags = mmap.MAP_SHARED | _MAP_FIXED | getattr(mmap, "MAP_POPULATE", 0)
    if call(address, size, mmap.PROT_READ, flags, descriptor, 0) != address:
        raise OSError(get_errno(), "cannot map the packed weights")


@contextlib.contextmanager
def _open_shared(key: str, fill: Fill) -> Iterator[IO[bytes]]:
    if not hasattr(os, "memfd_create"):
        with tempfile.TemporaryFile() as private:
            fill(private)
            private.flush()
            yield private
        return
    with _open_oldest(f"warmslot-{key}-") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            # The seal says that it is whole. Without one, whoever began to fill it has failed.
            if not fcntl.fcntl(file, fcntl.F_GET_SEALS):
                file.truncate(0)
                fill(file)
                file.flush()
                seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, seals)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
        # Older kernels refuse to share a sealed file that is open for writing.
        with _reopen(file) as readable:
            yield readable


def _open_oldest(prefix: str) -> IO[bytes]:
    """Offer a new file before looking, so that processes that start together agree on one."""
    name = f"{prefix}{time.monotonic_ns():020}"
    own = os.fdopen(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+b")
    for target, link in sorted(_open_files(f"/memfd:{prefix}")):
        if target.startswith(f"/memfd:{name}"):
            break
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # It may have ended.
            older = stack.enter_context(link.open("r+b"))
            is_same = str(Path(f"/proc/self/fd/{older.fileno()}").readlink()) == target
            if is_same and os.fstat(older.fileno()).st_uid == os.geteuid():
                stack.pop_all()
                own.close()
                return older
    return own


def _open_files(prefix: str) -> Iterator[tuple[str, Path]]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for link in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if (target := str(link.readlink())).startswith(prefix):
                        yield target, link


def _reopen(file: IO[bytes]) -> IO[bytes]:
    return Path(f"/proc/self/fd/{file.fileno()}").open("rb")
