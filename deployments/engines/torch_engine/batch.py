"""A step's spans as flat arrays. The C code trusts every index, so all are checked here."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.engines.scheduling.step import MAX_DRAFTS, Span
from deployments.engines.torch_engine.kv import PagedKV


@dataclass(slots=True)
class Placed:
    """A span, and where it is in the batch."""

    span: Span
    offset: int  # of its first token
    count: int  # of its tokens and drafts
    table: int  # the offset of its block table


class Batch:
    def __init__(self, spans: Sequence[Span], kv: PagedKV, vocab_size: int) -> None:
        self.spans: list[Placed] = []
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.blocks = array("i")
        self.rows = array("i")
        self.kept = array("i")  # the tokens that need logits
        for span in spans:
            self._add(span, kv)
        if self.tokens and not 0 <= min(self.tokens) <= max(self.tokens) < vocab_size:
            raise IndexError(f"a token id is outside a vocabulary of {vocab_size}")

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

        self.spans.append(Placed(span, len(self.tokens), count, len(self.blocks)))
        self.blocks.extend(table)
        self.rows.extend(table[i // size] * size + i % size for i in range(span.start, end))
        self.positions += _tree_positions(span) if span.drafts else range(span.start, end)
        self.tokens += [*span.tokens, *span.drafts]
        self.kept.extend(range(len(self.tokens) - span.num_outputs, len(self.tokens)))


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
