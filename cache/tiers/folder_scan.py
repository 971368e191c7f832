"""Makes a folder's index agree with its files, a page at a time, between other work."""

import fcntl
import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice

from cache.tiers.chunk_file import PARTIAL, ChunkName
from cache.tiers.folder import Folder
from cache.tiers.folder_index import PAGE, FolderIndex

# The folder's time does not show a change inside a file, or one made at the moment of our own.
_RESCAN_SECONDS = 3600
_REST = 4  # Between long scans, this many times their length, in case the folder keeps changing.
_POLL_SECONDS = 0.2


class Scanner:
    """Of the processes that share a folder, one scans for all. Any may scan a small folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._pages: Generator[bool, None, None] | None = None
        self._rests_until = 0.0

    @staticmethod
    def is_due(index: FolderIndex) -> bool:
        state = index.state
        is_old = abs(time.time() - state.scanned_at) > _RESCAN_SECONDS
        return not state.is_complete or state.scans_done != state.scans_wanted or is_old

    def step(self, index: FolderIndex, is_urgent: bool) -> bool:
        """Scan one page. Returns False if we are resting, or another process is scanning."""
        if self._pages is None:
            if not is_urgent and time.monotonic() < self._rests_until:
                return False
            self._pages = self._scan(index)
        has_scanned = None
        try:
            has_scanned = next(self._pages, None)
        finally:
            if not has_scanned:
                self.stop()
        return has_scanned is not False

    def stop(self) -> None:
        if self._pages:
            self._pages.close()
        self._pages = None

    def _scan(self, index: FolderIndex) -> Generator[bool, None, None]:
        folder, began = self._folder, time.monotonic()
        epoch, request = index.state.epoch, index.state.scans_wanted
        is_long = False
        with ExitStack() as stack:
            for names in stack.enter_context(closing(list_pages(folder))):
                if len(names) == PAGE and not is_long:
                    is_long = True
                    if not _take_turn(index, stack):
                        self._rests_until = time.monotonic() + _POLL_SECONDS
                        yield False  # `step` ends the scan here.
                with folder.transaction() as index:
                    if index.state.epoch != epoch:
                        return  # It is another index, or another process has finished a scan.
                    adopt(folder, index, names)
                    index.state.is_complete |= len(names) < PAGE
                if len(names) == PAGE:
                    yield True
            yield from self._check_entries(epoch)
            with folder.transaction() as index:
                if index.state.epoch == epoch:
                    index.verify()
                    index.state.scans_done, index.state.scanned_at = request, int(time.time())
        if is_long:
            self._rests_until = time.monotonic() + _REST * (time.monotonic() - began)

    def _check_entries(self, epoch: int) -> Iterator[bool]:
        """Find the files that have gone or changed. They are looked at without the lock."""
        folder, last = self._folder, None
        while True:
            with folder.transaction() as index:
                entries = index.entries_after(last) if index.state.epoch == epoch else []
            if changed := [entry.name for entry in entries if folder.stat(entry.name) != entry]:
                with folder.transaction() as index:
                    for name in changed:
                        folder.note(index, name)
            if len(entries) < PAGE:
                return
            last = entries[-1].name
            yield True


def list_pages(folder: Folder) -> Generator[list[str], None, None]:
    """Yield the names in a folder. Only the last page is short, and it may be empty."""
    with os.scandir(folder.path) as files:
        while True:
            names = [file.name for file in islice(files, PAGE)]
            yield names
            if len(names) < PAGE:
                return


def adopt(folder: Folder, index: FolderIndex, names: Sequence[str]) -> None:
    """Enter the chunk files that the index lacks, and remove partial files that nobody reserved."""
    reserved = index.reservations()
    for text in names:
        name = ChunkName.parse(text.removesuffix(PARTIAL))
        if name and not text.endswith(PARTIAL):
            if not index.get(name):
                folder.note(index, name)
        elif name and name not in reserved and index.path:
            with suppress(OSError):
                folder.changing(text).unlink()


def _take_turn(index: FolderIndex, stack: ExitStack) -> bool:
    """Become the one process that scans, until `stack` closes."""
    if index.path is None:
        return True
    descriptor = os.open(index.path.parent, os.O_RDONLY | os.O_DIRECTORY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
