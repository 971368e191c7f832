"""Read-only memory that the processes of one user on one machine share, under a key.

It is a file in memory with no path, so nothing is left behind however its users end. A process
finds it among the others' open files, which takes Linux. Elsewhere each has a copy of its own.
"""

import contextlib
import fcntl
import mmap
import os
import random
import stat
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
_AGREED = 0o600  # as a file's mode. A new one has 0o777 or 0o666.
_MAX_TRIES = 50  # A process that is frozen as it makes its offer must not hold up the rest.

Fill = Callable[[IO[bytes]], None]


class SharedMemory:
    """The first process to ask for a key calls `fill`, and the others wait for it."""

    def __init__(self, key: str, fill: Fill) -> None:
        with _open_filled(key, fill) as file:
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
def _open_filled(key: str, fill: Fill) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file: IO[bytes]
        try:
            file = stack.enter_context(_open_agreed(f"warmslot-{key}-"))
            fcntl.flock(file, fcntl.LOCK_UN)  # These two only try what `_fill_once` will need.
            _is_whole(file)
        except (AttributeError, OSError):  # This is not Linux, or a sandbox forbids it.
            file = stack.enter_context(tempfile.TemporaryFile())
            fill(file)
            file.flush()
        else:
            _fill_once(file, fill)
        yield file


def _fill_once(file: IO[bytes], fill: Fill) -> None:
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        if not _is_whole(file):  # It is new, or whoever began to fill it has failed.
            with _link_to(file).open("wb") as writer:
                fill(writer)
                writer.flush()
                seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
                fcntl.fcntl(writer, fcntl.F_ADD_SEALS, seals)
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def _is_whole(file: IO[bytes]) -> bool:
    return bool(fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_WRITE)


def _open_agreed(name: str) -> IO[bytes]:
    """Offer a new file before looking, so that of two that start together, one sees the other.

    Whoever sees no other offer marks its own as agreed. Those that see only offers try again.
    """
    tries = 0
    while True:
        began, tries = time.monotonic(), tries + 1
        with os.fdopen(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "rb") as own:
            is_alone = True
            for target, link in _open_files(f"/memfd:{name}"):
                with contextlib.suppress(OSError), link.open("rb") as file:  # It may be closed now.
                    status = os.fstat(file.fileno())
                    if str(_link_to(file).readlink()) != target or status.st_uid != os.geteuid():
                        continue
                    if stat.S_IMODE(status.st_mode) == _AGREED:
                        return _link_to(file).open("rb")
                    is_alone &= os.path.sameopenfile(file.fileno(), own.fileno())
            if is_alone or tries == _MAX_TRIES:
                os.fchmod(own.fileno(), _AGREED)
                return _link_to(own).open("rb")
        time.sleep(random.SystemRandom().uniform(0, 10) * (time.monotonic() - began))


def _open_files(prefix: str) -> Iterator[tuple[str, Path]]:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for link in (process / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if (target := str(link.readlink())).startswith(prefix):
                        yield target, link


def _link_to(file: IO[bytes]) -> Path:
    return Path(f"/proc/self/fd/{file.fileno()}")
