"""What a smaller or larger cache would miss, from the reuse distances of a sample of blocks."""

from collections import OrderedDict, deque
from collections.abc import Sequence

from cache.hashing import BlockHash, count_held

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
            num_missed = (len(sample) - count_held(sample, cache)) / self._rate
            self.missed_tokens[scale] += num_tokens + (num_missed - reusable) * self._block_size
        self._use(sample + self._sample(prompt[reusable:]))

    def use(self, chain: Sequence[BlockHash]) -> None:
        self._use(self._sample(chain))

    def clear(self) -> None:
        for cache in self._caches.values():
            cache.clear()

    def _use(self, sample: list[BlockHash]) -> None:
        """Tails go first, so what a cache holds of a chain is always its start."""
        for scale, cache in self._caches.items():
            num_held = count_held(sample, cache)
            cache.update(dict.fromkeys(reversed(sample[num_held:])))
            deque(map(cache.move_to_end, reversed(sample[:num_held])), maxlen=0)  # a loop in C
            while len(cache) > self._sizes[scale]:
                cache.popitem(last=False)

    def _sample(self, chain: Sequence[BlockHash]) -> list[BlockHash]:
        bound = self._bound
        return [block for block in chain if block < bound]
