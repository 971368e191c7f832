"""Follows a folder's index, and tells the replica which of its model's chunks are on disk."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from cache.events import Event, EventLog, Removed, Stored
from cache.hashing import BlockHash
from cache.tiers.folder_index import PAGE, FolderIndex
from cache.tiers.key_set import KeySet


@dataclass(frozen=True)
class _Position:
    epoch: int | None = None
    seq: int = 0  # in the change log
    reload_after: BlockHash | None = b""  # While all keys are being read again, the last so far.


@dataclass(frozen=True)
class News:
    """One page from the index. It counts only if its transaction commits."""

    position: _Position
    changes: dict[BlockHash, bool]
    reloaded: tuple[BlockHash, list[BlockHash]] | None  # a key, and the page of keys after it
    is_all: bool


class DiskKeys:
    """The replica's lock is taken for a page of keys at most."""

    def __init__(self, model: str, lock: AbstractContextManager[object], log: EventLog) -> None:
        self.keys = KeySet()  # guarded by `lock`
        self._model, self._lock, self._log = model, lock, log
        self._position = _Position()
        with lock:
            log.sources.append(self._snapshot)

    def read(self, index: FolderIndex) -> News:
        state, position, reloaded = index.state, self._position, None
        is_same = position.epoch == state.epoch
        if is_same and (logged := index.changes_after(self._model, position.seq)):
            changes, position = logged[0], replace(position, seq=logged[1])
        else:
            changes, position = {}, _Position(state.epoch, state.seq)
        # An index that is still being built would make keys seem to be gone.
        if position.reload_after is not None and state.is_complete:
            keys = index.keys_after(self._model, position.reload_after)
            reloaded = position.reload_after, keys
            position = replace(position, reload_after=keys[-1] if len(keys) == PAGE else None)
        is_reloading = position.reload_after is not None and state.is_complete
        return News(position, changes, reloaded, position.seq == state.seq and not is_reloading)

    def apply(self, news: News) -> None:
        self._position = news.position
        self.remove([key for key, is_present in news.changes.items() if not is_present])
        self.add([key for key, is_present in news.changes.items() if is_present])
        if news.reloaded:
            after, keys = news.reloaded
            known = set(self.keys.between(after, news.position.reload_after))
            self.remove(list(known.difference(keys)))
            self.add([key for key in keys if key not in known])

    def add(self, keys: Sequence[BlockHash]) -> None:
        for start in range(0, len(keys), PAGE):
            with self._lock:
                if new := [key for key in keys[start : start + PAGE] if key not in self.keys]:
                    self.keys |= set(new)
                    self._log.emit(Stored("disk", new))

    def remove(self, keys: Sequence[BlockHash], evicted: bool = False) -> None:
        for start in range(0, len(keys), PAGE):
            with self._lock:
                # An eviction is counted even if we had not yet heard of the chunk.
                page = keys[start : start + PAGE]
                if gone := [key for key in page if evicted or key in self.keys]:
                    self.keys -= set(gone)
                    self._log.emit(Removed("disk", gone, evicted))

    def forget(self) -> None:
        self._position = _Position()
        self.remove(self.keys.between(b"", None))

    def _snapshot(self) -> list[Event]:
        return [Stored("disk", self.keys.snapshot())]
