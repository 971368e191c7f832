"""A disk tier on its own, with chains of chunks whose bytes follow from their keys."""

import hashlib
import os
import time
from collections import Counter

from cache.bookkeeping import Bookkeeping
from cache.chunks import Chunk
from cache.events import Removed
from cache.tiers.chunk_file import HEADER_BYTES, ChunkName, write_chunk
from cache.tiers.disk import DiskTier
from cache.tiers.folder_index import INDEX_FILE
from cache.tiers.interface import ChunkSpec

SPEC = ChunkSpec(bytes(32), 16, 1024)
MODEL = SPEC.fingerprint[:8].hex()
FILE_BYTES = HEADER_BYTES + SPEC.num_bytes


def files_in(folder):
    """Return all that a folder holds beside its index."""
    return set(folder.iterdir()) - {folder / INDEX_FILE.parent}


def chain(word):
    """Make a chunk for each letter."""
    keys = [hashlib.sha256(word[: n + 1].encode()).digest() for n in range(len(word))]
    return [Chunk(n, [key], keys[n - 1] if n else None, 16) for n, key in enumerate(keys)]


def keys_of(*words):
    return {chunk.key for word in words for chunk in chain(word)}


def keys_in(folder):
    return {ChunkName.parse(path.name).key for path in folder.glob("*.wskv")}


def path_of(folder, chunk):
    return folder / str(ChunkName(MODEL, chunk.key, chunk.start))


def payload_of(chunk):
    return memoryview(chunk.key * (SPEC.num_bytes // 32))


def put(folder, word, until=1000):
    """Write a chain's files as someone would who knows of no index."""
    for chunk in chain(word):
        with path_of(folder, chunk).open("wb") as file:
            write_chunk(file.fileno(), SPEC.fingerprint, chunk.key, 16, payload_of(chunk))
        os.utime(file.name, (until, until))


class Replica:
    """It is its own `TierObserver`."""

    def __init__(self, folder, num_files):
        books = Bookkeeping()
        self.lock, self.log = books.lock, books.log
        self.counts, self.events = Counter(), []
        self.log.listeners.append(self.events.append)
        self.disk = DiskTier(folder, num_files * FILE_BYTES, SPEC, self.lock, self.log, self)

    @property
    def keys(self):
        self.disk.flush()
        return set(self.disk.keys)

    @property
    def num_evicted(self):
        return sum(len(e.hashes) for e in self.events if isinstance(e, Removed) and e.evicted)

    def begin(self, chunk, lease=0):
        return self.disk.write(chunk, payload_of(chunk), time.monotonic() + lease)

    def save(self, word, lease=0):
        """Say for each chunk whether it went without a loss."""
        return [self.begin(chunk, lease).result() for chunk in chain(word)]

    def serves(self, chunk):
        payload = memoryview(bytearray(SPEC.num_bytes))
        is_found = self.disk.read(chunk, payload)
        assert not is_found or payload == payload_of(chunk)
        return is_found

    def saved(self, tier, key, num_tokens):
        self.counts["saved"] += 1

    def loaded(self, tier, key):
        pass

    def dropped(self, tier):
        self.counts["dropped"] += 1
