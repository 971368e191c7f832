"""Which chunks to save or load. No tensors, so every engine plans with this same code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cache.events import Source, Tier
from cache.hashing import BlockHash
from cache.rates import Rates


def unsaved_ranges(num_saved: int, num_computed: int, chunk_size: int) -> list[range]:
    """Return the tokens of each chunk that is complete but not yet saved.

    Rounding down leaves a partial chunk alone: the token after a boundary causes no write.
    """
    chunks = range(num_saved // chunk_size, num_computed // chunk_size)
    return [range(n * chunk_size, (n + 1) * chunk_size) for n in chunks]


@dataclass(frozen=True, slots=True)
class Chunk:
    start: int  # the number of blocks before it
    hashes: Sequence[BlockHash]
    parent: BlockHash | None  # the key of the chunk before it
    num_tokens: int  # Anything but `chunk_size` is a fault, which the store refuses and counts.

    @property
    def key(self) -> BlockHash:
        """The last block's hash, which covers the chunk and all before it."""
        return self.hashes[-1]

    @property
    def stop(self) -> int:
        return self.start + len(self.hashes)


@dataclass(frozen=True, slots=True)
class Peer:
    """Another replica, which the router believes to hold a prompt's first blocks."""

    id: str
    num_blocks: int


@dataclass(frozen=True, slots=True)
class Restore:
    """A plan to fill the blocks from `start` to `stop` by copy."""

    start: int
    stop: int
    chunks: list[tuple[Chunk, Source]]  # the first and the last may reach beyond those blocks
    peer: str | None
    patience: float  # seconds after which computing the rest is the better bet


@dataclass(frozen=True)
class ChunkPlanner:
    block_size: int
    chunk_size: int

    @property
    def width(self) -> int:
        """Blocks in a chunk."""
        return self.chunk_size // self.block_size

    def keys(self, hashes: Sequence[BlockHash]) -> Sequence[BlockHash]:
        return hashes[self.width - 1 :: self.width]

    def completes_chunk(self, num_saved: int, num_computed: int) -> bool:
        return bool(unsaved_ranges(num_saved, num_computed, self.chunk_size))

    def saves(self, hashes: Sequence[BlockHash], num_saved: int, num_computed: int) -> list[Chunk]:
        num_hashed = (len(hashes) + 1) * self.block_size - 1  # A last, partial block has no hash.
        ranges = unsaved_ranges(num_saved, min(num_computed, num_hashed), self.chunk_size)
        return [self._chunk(hashes, tokens) for tokens in ranges]

    def _chunk(self, hashes: Sequence[BlockHash], tokens: range) -> Chunk:
        start, stop = tokens.start // self.block_size, tokens.stop // self.block_size
        return Chunk(start, hashes[start:stop], hashes[start - 1] if start else None, len(tokens))

    def restore(
        self,
        hashes: Sequence[BlockHash],
        wanted: range,
        locate: Callable[[BlockHash], Tier | None],
        peer: Peer | None,
        rates: Rates,
    ) -> Restore:
        """Plan to fetch as many of the `wanted` blocks as come quicker by copy than by compute."""
        found: list[tuple[Chunk, Source]] = []
        gain, best_gain, best_count = 0.0, 0.0, 0
        first, size = wanted.start // self.width * self.width, self.block_size
        for start in range(first, wanted.stop if wanted else 0, self.width):
            if start + self.width > len(hashes):
                break
            chunk = self._chunk(hashes, range(start * size, start * size + self.chunk_size))
            source: Source | None = locate(chunk.key)
            if source is None and peer and chunk.stop <= peer.num_blocks:
                source = "peer"
            if source is None:
                break
            found.append((chunk, source))
            num_useful = min(chunk.stop, wanted.stop) - max(chunk.start, wanted.start)
            gain += num_useful * size * rates.compute - self.chunk_size * rates.of(source)
            if gain > best_gain:
                best_gain, best_count = gain, len(found)
        del found[best_count:]
        stop = min(found[-1][0].stop, wanted.stop) if found else wanted.start
        patience = max(_MIN_PATIENCE, (stop - wanted.start) * self.block_size * rates.compute)
        return Restore(wanted.start, stop, found, peer.id if peer else None, patience)


_MIN_PATIENCE = 2.0
