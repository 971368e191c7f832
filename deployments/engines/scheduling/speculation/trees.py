"""Token trees in the paged cache. Node 0 is the root, and node i + 1 is a child of parents[i]."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from cache.pool import BlockPool

MoveRows = Callable[[Sequence[int], Sequence[int]], None]  # reads all sources, then writes


class Rooted(Protocol):
    blocks: list[int]
    num_computed: int  # also the root's position; node n's KV lies n positions further


def depths(parents: Sequence[int]) -> list[int]:
    result = [0]
    for parent in parents:
        result.append(result[parent] + 1)
    return result


def path_to(parents: Sequence[int], leaf: int | None) -> list[int]:
    """Return the nodes below the root, down to `leaf`."""
    if not all(0 <= parent <= n for n, parent in enumerate(parents)):
        raise ValueError("a node's parent must come before it")
    if not 0 <= (leaf or 0) <= len(parents):
        raise ValueError(f"a tree of {len(parents) + 1} nodes has no node {leaf}")
    path = []
    while leaf:
        path.append(leaf)
        leaf = parents[leaf - 1]
    return path[::-1]


class TreeStore:
    def __init__(
        self, sequences: Mapping[str, Rooted], pool: BlockPool, block_size: int, move: MoveRows
    ) -> None:
        self._sequences, self._pool, self._block_size, self._move = (
            sequences,
            pool,
            block_size,
            move,
        )

    def commit(
        self, ids: Sequence[str], parents: Sequence[Sequence[int]], leaves: Sequence[int | None]
    ) -> None:
        """Keep each root and the path to its leaf, as plain decoding would have laid them out.

        It knows nothing of any forward pass, so it takes any sequences, in any order, at any time.
        """
        size = self._block_size
        paths = [path_to(tree, leaf) for tree, leaf in zip(parents, leaves, strict=True)]
        sequences = [self._sequences[sequence_id] for sequence_id in ids]
        sources: list[int] = []
        targets: list[int] = []
        for sequence, path in zip(sequences, paths, strict=True):
            for depth, node in enumerate(path, 1):
                if node != depth:
                    for rows, offset in ((sources, node), (targets, depth)):
                        block, row = divmod(sequence.num_computed + offset, size)
                        rows.append(sequence.blocks[block] * size + row)
        if sources:
            self._move(sources, targets)
        for sequence, path in zip(sequences, paths, strict=True):
            num_kept = (sequence.num_computed + len(path)) // size + 1
            self._pool.release(sequence.blocks[num_kept:])
            del sequence.blocks[num_kept:]


def paths(parents: Sequence[int], window: int | None) -> list[int]:
    """Return for each node of a tree a bit for itself, and one for each ancestor in its window."""
    found = [1]
    for node, parent in enumerate(parents, 1):
        path = found[parent] | 1 << node
        if window is not None and path.bit_count() > window:
            path &= path - 1  # The oldest ancestor has left it.
        found.append(path)
    return found
