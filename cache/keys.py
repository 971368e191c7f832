"""A router's short names for blocks and chunks, and how it checks its set of them."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from cache.hashing import BlockHash, unpack_hashes

KEY_BYTES = 8  # the start of a hash. A collision costs one wrong prediction.
_BUCKETS = 64
_LONGEST_ROW = 32  # keys, on average


class KeySet:
    """Takes whole hashes or their keys. It needs 10 bytes for each, where a set would need 115.

    Keys lie side by side in short strings of bytes, and a look-up searches one of those.
    """

    _rows: list[bytes]
    _mask: int
    _size: int

    def __init__(self) -> None:
        self.clear()

    def __contains__(self, block: object) -> bool:
        key: BlockHash = block[:KEY_BYTES]  # type: ignore[index]
        return key in self._rows[hash(key) & self._mask]

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[BlockHash]:
        return iter(unpack_hashes(b"".join(self._rows), self._size))

    def count_held(self, chain: Sequence[BlockHash], start: int = 0, width: int = 1) -> int:
        """As `hashing.count_held`, without a call for each look-up: a decision makes thousands."""
        rows, mask, last = self._rows, self._mask, width - 1
        low, high, middle = start, len(chain) // width, start
        while low < high:
            key = chain[middle * width + last][:KEY_BYTES]
            if key in rows[hash(key) & mask]:
                low = middle + 1
            else:
                high = middle
            middle = (low + high) // 2
        return low

    def update(self, hashes: Collection[BlockHash]) -> None:
        if (size := self._size + len(hashes)) > _LONGEST_ROW * len(self._rows):
            hashes, self._size = [*self, *hashes], 0
            self._mask = (1 << (2 * size // _LONGEST_ROW).bit_length()) - 1
            self._rows = [b""] * (self._mask + 1)
        rows, mask = self._rows, self._mask
        for key in shorten(hashes):
            if key not in rows[number := hash(key) & mask]:
                rows[number] += key
                self._size += 1

    def remove(self, hashes: Iterable[BlockHash]) -> None:
        rows, mask = self._rows, self._mask
        for key in shorten(hashes):
            if key in rows[number := hash(key) & mask]:
                rows[number] = rows[number].replace(key, b"", 1)
                self._size -= 1

    def clear(self) -> None:
        self._rows, self._mask, self._size = [b""], 0, 0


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
    return [key for key in shorten(hashes) if key[-1] % _BUCKETS in buckets]
