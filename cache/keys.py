"""A router's short names for blocks and chunks, and how it checks its set of them."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from cache.hashing import BlockHash

KEY_BYTES = 8  # the start of a hash. A collision costs one wrong prediction.
_BUCKETS = 64


class KeySet:
    """Takes whole hashes or their keys, and keeps keys."""

    def __init__(self, hashes: Iterable[BlockHash] = ()) -> None:
        self.keys = set(shorten(hashes))

    def __contains__(self, block: object) -> bool:
        return block[:KEY_BYTES] in self.keys  # type: ignore[index]

    def __len__(self) -> int:
        return len(self.keys)


def shorten(hashes: Iterable[BlockHash]) -> list[BlockHash]:
    return [block[:KEY_BYTES] for block in hashes]


def pack_keys(hashes: Sequence[BlockHash]) -> bytes:
    return np.array(hashes, f"S{KEY_BYTES}").tobytes()


def checksums(hashes: Collection[BlockHash]) -> list[int]:
    """Return a sum for each bucket of keys. Where two sets have the same, they agree."""
    keys, sums = np.frombuffer(pack_keys(list(hashes)), ">u8"), np.zeros(_BUCKETS, np.uint64)
    np.add.at(sums, keys % _BUCKETS, keys)
    return list(sums.tolist())


def in_buckets(hashes: Iterable[BlockHash], buckets: Collection[int]) -> list[BlockHash]:
    return [key for key in shorten(hashes) if key.ljust(KEY_BYTES, b"\0")[-1] % _BUCKETS in buckets]
