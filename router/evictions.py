"""Which blocks the replicas have evicted, so that a miss can be told from a new prompt."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from cache.hashing import BlockHash, count_held
from cache.keys import KEY_BYTES, pack_keys, shorten

# In blocks, of which each takes 4 bytes.
MIN_HORIZON, _MAX_HORIZON = 250_000, 2**23
_TURNOVERS = 16  # how many times the replicas' capacity is remembered
_BATCH = 2048  # blocks that are entered together
_STIR = 0x9E3779B97F4A7C15  # A key chooses a word, and its product with this chooses the bits.


class _BloomFilter:
    """Each block sets eight bits of one word. When full, it errs once in several thousand tests."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._words = np.zeros(capacity // 2 + 1, np.uint64)

    def __contains__(self, key: BlockHash) -> bool:
        number = int.from_bytes(key, "little")
        word = self._words.item(number % len(self._words))
        bits = (number * _STIR % 2**64).to_bytes(KEY_BYTES, "little")
        return bool(word) and all(word >> (byte >> 2) & 1 for byte in bits)

    def update(self, keys: Collection[BlockHash]) -> None:
        numbers = np.frombuffer(pack_keys(list(keys)), "<u8")
        places = numbers % np.uint64(len(self._words))
        bits = (numbers * np.uint64(_STIR)).view(np.uint8).reshape(-1, KEY_BYTES)
        masks = np.bitwise_or.reduce(np.uint64(1) << (bits >> 2), axis=1)
        # A block that comes and goes again and again must not use up the capacity.
        self.size += int(np.count_nonzero(self._words[places] & masks != masks))
        np.bitwise_or.at(self._words, places, masks)


class Evictions:
    """Remembers at least the last `_horizon` evicted blocks, and at most twice as many."""

    def __init__(self, scale: float = 1) -> None:
        """The limits are multiplied by `scale`."""
        self._least, self._most = int(scale * MIN_HORIZON), int(scale * _MAX_HORIZON)
        self._horizon = self._least
        self._latest: set[BlockHash] = set()
        self._filters: list[_BloomFilter] = []  # the newest first

    def __contains__(self, block: object) -> bool:
        assert isinstance(block, BlockHash)
        key = block[:KEY_BYTES]
        return key in self._latest or any(key in older for older in self._filters)

    def fit(self, capacity: int) -> None:
        """`capacity` is the blocks that the replicas hold in all."""
        self._horizon = min(max(self._least, _TURNOVERS * capacity), self._most)

    def add(self, blocks: Iterable[BlockHash]) -> None:
        self._latest.update(shorten(blocks))
        if len(self._latest) >= min(_BATCH, self._horizon):
            if not self._filters or self._filters[0].size >= self._filters[0].capacity:
                self._filters = [_BloomFilter(self._horizon), *self._filters[:1]]
            self._filters[0].update(self._latest)
            self._latest = set()

    def clear(self) -> None:
        self._latest, self._filters = set(), []

    def reach(self, prompt: Sequence[BlockHash], num_held: int, width: int) -> int:
        """Extend the blocks that are held somewhere by those that were. Tiers name only chunks."""
        num_chunks = count_held(prompt, self, num_held // width, width)
        return count_held(prompt, self, max(num_held, num_chunks * width))
