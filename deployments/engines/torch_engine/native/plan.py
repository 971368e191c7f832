"""Cuts a layer's attention into jobs: some queries, and a range of keys that they read together.

A token may be in several jobs, whose results are merged. That lets decoding sequences read a shared
prefix once, and lets threads share one long context.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from deployments.engines.scheduling.speculation.trees import paths
from deployments.engines.torch_engine.batch import Batch, Placed
from deployments.engines.torch_engine.native.library import declarations

_KEYS_FOR_ONE = 256  # in a job of one query, which takes all its heads and so only one thread
_KEYS_FOR_MANY = 1024  # in a job of drafts, or of decoders behind the same prefix
_MIN_SHARED_KEYS = 64  # Fewer are not worth a job.


class Query(NamedTuple):
    """It sees the keys `first` to `end`, and key `end + i` if bit i of `tree` is set."""

    token: int
    first: int
    end: int
    tree: int = 0


class Job(NamedTuple):
    query: int
    num_queries: int
    table: int
    first: int
    end: int


class Decoder(NamedTuple):
    placed: Placed
    queries: list[Query]


class Plan:
    def __init__(
        self, batch: Batch, block_size: int, job_tokens: int, window: int | None, only_outputs: bool
    ) -> None:
        """A prompt gets a job for each `job_tokens` of its tokens."""
        self.jobs: list[Job] = []
        self.queries: list[Query] = []
        self._block_size = block_size
        decoders = []
        for placed in batch.outputs() if only_outputs else batch.spans:
            queries = _queries(placed, window)
            if len(placed.span.tokens) > 1:
                self._add_prefill(placed, queries, job_tokens)
            else:
                decoders.append(Decoder(placed, queries))
        if window is None:
            self._add_decoders(decoders, 0, 0)
        else:
            for decoder in decoders:
                self._add_rest(decoder, decoder.queries[0].first)

        parts = defaultdict(list)
        for index, query in enumerate(self.queries):
            parts[query.token].append(index)
        outputs = [parts[token] for token in sorted(parts)]
        ffi = declarations()
        self._arrays = (
            ffi.new("Job[]", self.jobs),
            ffi.new("Query[]", self.queries),
            ffi.new("int[]", list(chain.from_iterable(outputs))),
            ffi.new("int[]", list(accumulate(map(len, outputs), initial=0))),
        )
        counts = len(self.jobs), len(self.queries), len(outputs)
        self.struct = ffi.new("Plan *", (*self._arrays, *counts))

    def _add_job(self, queries: Sequence[Query], table: int, first: int, end: int) -> None:
        self.jobs.append(Job(len(self.queries), len(queries), table, first, end))
        self.queries += queries

    def _add_prefill(self, placed: Placed, queries: list[Query], size: int) -> None:
        # The longest jobs go first, so that threads finish together.
        for start in reversed(range(0, len(queries), size)):
            tile = queries[start : start + size]
            self._add_job(tile, placed.table, tile[0].first, tile[-1].end)

    def _add_range(self, queries: Sequence[Query], table: int, first: int, end: int) -> None:
        size = _KEYS_FOR_ONE if len(queries) == 1 else _KEYS_FOR_MANY
        for start in range(first, end, size):
            self._add_job(queries, table, start, min(end, start + size))

    def _add_rest(self, decoder: Decoder, first: int) -> None:
        placed = decoder.placed
        self._add_range(decoder.queries, placed.table, first, placed.span.start + placed.count)

    def _add_decoders(self, decoders: list[Decoder], covered: int, common: int) -> None:
        """Add jobs from key `covered` on, for decoders that have `common` blocks in common."""
        size = self._block_size
        branches = defaultdict(list)
        for decoder in decoders:
            span = decoder.placed.span
            if common < span.start // size:
                branches[span.blocks[common]].append(decoder)
            else:
                self._add_rest(decoder, covered)
        for branch in branches.values():
            if len(branch) == 1:
                self._add_rest(branch[0], covered)
                continue
            shared, reached = _common_blocks(branch, size), covered
            if shared * size - covered >= _MIN_SHARED_KEYS:
                queries = [query for decoder in branch for query in decoder.queries]
                reached = shared * size
                self._add_range(queries, branch[0].placed.table, covered, reached)
            self._add_decoders(branch, reached, shared)


def _common_blocks(decoders: list[Decoder], block_size: int) -> int:
    """Count the leading blocks that are full, and the same, in all the tables."""
    tables = [d.placed.span.blocks[: d.placed.span.start // block_size] for d in decoders]
    lowest, highest = min(tables), max(tables)  # No two tables part earlier than these.
    pairs = enumerate(zip(lowest, highest, strict=False))
    return next((index for index, (a, b) in pairs if a != b), len(lowest))


def _queries(placed: Placed, window: int | None) -> list[Query]:
    start, offset, reach = placed.end - placed.count, placed.offset, window or placed.end
    if not placed.span.drafts:
        nodes = range(placed.count)
        return [Query(offset + i, max(0, start + i + 1 - reach), start + i + 1) for i in nodes]
    return [
        Query(offset + node, max(0, start + path.bit_count() - reach), start, path)
        for node, path in enumerate(paths(placed.span.parents, window))
    ]
