"""What a smaller or larger cache would miss, from the reuse distances of a sample of blocks."""

from collections import OrderedDict
from collections.abc import Sequence

from cache.hashing import BlockHash

SCALES = (0.5, 1, 2, 4, 8)
_MAX_SAMPLES = 32_768


class CapacityModel:
    """Runs a miniature LRU cache for each scale, on the blocks whose hash falls in a fixed range.

    It counts misses and not hits. A block that is in every prompt makes up many of the hits, so
    their estimate would depend on whether that one block is in the sample.
    """

    def __init__(self, num_blocks: int, block_size: int, max_samples: int = _MAX_SAMPLES) -> None:
        self.missed_tokens = dict.fromkeys(SCALES, 0.0)
        self._block_size = block_size
        bound = max(1, min(2**24 - 1, int(2**24 * max_samples / (max(SCALES) * num_blocks))))
        self._bound, self._rate = bound.to_bytes(3, "big"), bound / 2**24
        self._sizes = {scale: round(scale * num_blocks * self._rate) for scale in SCALES}
        self._caches: dict[float, OrderedDict[BlockHash, None]]
        self._caches = {scale: OrderedDict() for scale in SCALES}

    def request(self, prompt: Sequence[BlockHash], num_tokens: int) -> None:
        reusable = (num_tokens - 1) // self._block_size
        sample = self._sample(prompt[:reusable])
        for scale, cache in self._caches.items():
            num_missed = sum(block not in cache for block in sample) / self._rate
            self.missed_tokens[scale] += num_tokens + (num_missed - reusable) * self._block_size
        self.use(prompt)

    def use(self, chain: Sequence[BlockHash]) -> None:
        tail_first = self._sample(chain)[::-1]
        for scale, cache in self._caches.items():
            for block in tail_first:
                cache[block] = None
                cache.move_to_end(block)
            while len(cache) > self._sizes[scale]:
                cache.popitem(last=False)

    def clear(self) -> None:
        for cache in self._caches.values():
            cache.clear()

    def _sample(self, chain: Sequence[BlockHash]) -> list[BlockHash]:
        return [block for block in chain if block < self._bound]
