"""Chained block hashes: one hash names a block and everything before it."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Literal

import mmh3
import numpy as np

BlockHash = bytes
HashName = Literal["sha256", "murmur3"]

_DIGESTS: dict[HashName, Callable[[bytes], bytes]] = {
    "sha256": lambda data: hashlib.sha256(data).digest(),
    "murmur3": mmh3.mmh3_x64_128_digest,
}


@dataclass(frozen=True)
class BlockHasher:
    block_size: int
    algorithm: HashName = "sha256"

    def root(self, salt: str = "") -> BlockHash:
        """Return the parent of a first block."""
        encoded = salt.encode(errors="surrogatepass")
        header = array("I", [self.block_size, len(encoded)]).tobytes()
        return _DIGESTS[self.algorithm](b"warmslot" + header + encoded)

    def chain(self, parent: BlockHash, tokens: Sequence[int]) -> list[BlockHash]:
        """Hash the whole blocks of `tokens`, which follow the block `parent`."""
        digest, data, width = _DIGESTS[self.algorithm], array("I", tokens), self.block_size
        hashes = []
        for end in range(width, len(data) + 1, width):
            parent = digest(parent + data[end - width : end].tobytes())
            hashes.append(parent)
        return hashes

    def hash(self, tokens: Sequence[int], salt: str = "") -> list[BlockHash]:
        """Hash the whole blocks of a prompt."""
        return self.chain(self.root(salt), tokens)

    def extend(self, hashes: list[BlockHash], tokens: Sequence[int], salt: str = "") -> None:
        """Append the hashes of the whole blocks of `tokens` that `hashes` still lacks."""
        parent = hashes[-1] if hashes else self.root(salt)
        hashes += self.chain(parent, tokens[len(hashes) * self.block_size :])


def pack_hashes(hashes: Sequence[BlockHash]) -> bytes:
    return b"".join(hashes)


def unpack_hashes(packed: bytes, count: int, like: Sequence[BlockHash] = ()) -> list[BlockHash]:
    """Take those that begin the chain `like` from there: tables already know those objects."""
    size, both = len(packed) // max(1, count), range(min(count, len(like)))
    shared = bisect_left(both, True, key=lambda i: not packed.startswith(like[i], i * size))
    rest = (
        np.frombuffer(packed, f"V{size}", offset=shared * size).tolist() if shared < count else []
    )
    return [*like[:shared], *rest]


def count_shared(first: Sequence[BlockHash], second: Sequence[BlockHash]) -> int:
    """Count the leading blocks that two chains have in common."""
    both = range(min(len(first), len(second)))
    return bisect_left(both, True, key=lambda i: first[i] != second[i])


def count_held(
    chain: Sequence[BlockHash], held: Container[BlockHash], start: int = 0, width: int = 1
) -> int:
    """Count the leading blocks of `chain` that are held, taking the first `start` as given.

    With a `width`, count chunks of so many blocks, each of which is named by its last block.
    Tails are evicted before heads, so what is held is a prefix and a binary search finds its end.
    """
    low, high, last = start + 1, len(chain) // width, width - 1
    if start >= high or chain[start * width + last] not in held:
        return start
    while low < high:  # By hand: `bisect` would call a key function each time.
        middle = (low + high) // 2
        if chain[middle * width + last] in held:
            low = middle + 1
        else:
            high = middle
    return low
