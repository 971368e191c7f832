"""A step's spans as flat arrays. The kernels trust every index, so all are checked here."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from cache.groups import Kind
from deployments.engines.scheduling.step import MAX_DRAFTS, Span
from deployments.engines.torch_engine.cache_tensors import CacheTensors
from deployments.engines.torch_engine.kv import PagedKV


@dataclass(slots=True)
class Placed:
    """A span, and where it is in the batch."""

    span: Span
    offset: int  # of its first token
    count: int  # of its tokens and drafts
    table: int  # the offset of its block table

    @property
    def end(self) -> int:
        """The length of its context, with its own tokens and drafts."""
        return self.span.start + len(self.span.tokens) + len(self.span.drafts)


class Batch:
    def __init__(self, spans: Sequence[Span], kv: PagedKV, vocab_size: int) -> None:
        self.spans: list[Placed] = []
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.blocks = array("i")  # the block tables, one after another
        self.rows = array("i")  # where each token's KV goes
        self.kept = array("i")  # the tokens that need logits
        for span in spans:
            self._add(span, kv)
        if self.tokens and not 0 <= min(self.tokens) <= max(self.tokens) < vocab_size:
            raise IndexError(f"a token id is outside a vocabulary of {vocab_size}")

    def outputs(self) -> list[Placed]:
        """Place the spans in a batch of only the `kept` tokens, which are the last of each."""
        outputs, offset = [], 0
        for placed in self.spans:
            if count := placed.span.num_outputs:
                outputs.append(Placed(placed.span, offset, count, placed.table))
                offset += count
        return outputs

    def _add(self, span: Span, kv: PagedKV) -> None:
        size, count = kv.block_size, len(span.tokens) + len(span.drafts)
        end = span.start + count
        if span.start < 0 or not span.tokens:
            raise ValueError("a span needs a token, and a start of at least 0")
        if end > len(span.blocks) * size:
            raise ValueError(f"{len(span.blocks)} blocks of {size} cannot hold {end} tokens")
        table = span.blocks[: -(-end // size)]
        if not 0 <= min(table) <= max(table) < kv.num_blocks:
            raise IndexError(f"a block is outside a cache of {kv.num_blocks} blocks")

        offset, indices = len(self.tokens), range(span.start, end)
        self.spans.append(Placed(span, offset, count, len(self.blocks)))
        self.blocks.fromlist(table)
        self.rows.fromlist([table[i // size] * size + i % size for i in indices])
        self.positions += _tree_positions(span) if span.drafts else indices
        self.tokens += span.tokens
        self.tokens += span.drafts
        self.kept.extend(range(offset + count - span.num_outputs, offset + count))


class Run(NamedTuple):
    """Neighbouring tokens that have the same adapter, or none."""

    digest: str
    first: int
    end: int


def adapter_digest(span: Span) -> str:
    return span.request.adapter.digest if span.request.adapter else ""


def adapter_runs(spans: Sequence[Placed]) -> list[Run]:
    """Cover all the tokens, unless no span has an adapter."""
    if not any(placed.span.request.adapter for placed in spans):
        return []
    runs = []
    for digest, alike in groupby(spans, lambda placed: adapter_digest(placed.span)):
        own = list(alike)
        runs.append(Run(digest, own[0].offset, own[-1].offset + own[-1].count))
    return runs


class Segment(NamedTuple):
    """Some tokens of one sequence, which take the recurrent state from one page to another."""

    first: int
    num_tokens: int
    source: int
    target: int


class Batches:
    """A step's `Batch` for each group of attention layers, and its segments for recurrent ones."""

    def __init__(self, spans: Sequence[Span], cache: CacheTensors, vocab_size: int) -> None:
        self.by_kind: dict[Kind, Batch] = {"full": Batch(spans, cache.kv["full"], vocab_size)}
        if "window" in cache.kv:
            windowed = [replace(span, blocks=span.window_blocks) for span in spans]
            self.by_kind["window"] = Batch(windowed, cache.kv["window"], vocab_size)
        self.segments: list[Segment] = []
        if cache.states is not None:
            for placed in self.by_kind["full"].spans:
                self.segments += _segments(placed, len(cache.states) - 1)


def _segments(placed: Placed, num_pages: int) -> list[Segment]:
    span, segments = placed.span, []
    if span.drafts or (span.state is None) != (span.start == 0):
        raise ValueError("a span of a recurrent model needs the state at its start, and no drafts")
    if not span.new_states or span.new_states[-1][0] != placed.end:
        raise ValueError("a span of a recurrent model needs a page for the state at its end")
    pages = [page for _, page in span.new_states] + ([] if span.state is None else [span.state])
    if len(set(pages)) < len(pages) or not 0 <= min(pages) <= max(pages) < num_pages:
        raise IndexError(f"the pages of a span's state must differ, and be among {num_pages}")
    start, source = span.start, num_pages if span.state is None else span.state
    for end, target in span.new_states:
        if end <= start:
            raise ValueError("a span's new states must be in the order of their positions")
        segments.append(Segment(placed.offset + start - span.start, end - start, source, target))
        start, source = end, target
    return segments


def _tree_positions(span: Span) -> list[int]:
    if len(span.tokens) != 1 or not len(span.parents) == len(span.drafts) <= MAX_DRAFTS:
        raise ValueError(f"a tree is one token and up to {MAX_DRAFTS} drafts, each with a parent")
    if span.num_outputs <= len(span.drafts):
        raise ValueError("only a span that samples can have drafts")
    positions = [span.start]
    for parent in span.parents:
        if not 0 <= parent < len(positions):
            raise ValueError(f"the parent of node {len(positions)} cannot be node {parent}")
        positions.append(positions[parent] + 1)
    return positions
