"""The real replica bookkeeping around a toy model, whose answer depends on every KV entry."""

import time
from array import array
from collections import defaultdict
from dataclasses import replace
from itertools import count
from zlib import crc32

from cache.bookkeeping import Bookkeeping
from cache.groups import KVGroup, KVLayout
from cache.hashing import BlockHasher
from cache.options import CacheOptions
from cache.tiers.copying import restore_chunks, save_chunk
from cache.tiers.interface import ChunkSpec
from cache.tiers.store import ChunkStore, TierLimits
from deployments.engines.lifecycle import RequestLifecycle
from deployments.engines.scheduling.scheduler import Limits, Scheduler
from deployments.engines.scheduling.state_cache import count_pages
from deployments.engines.scheduling.step import Result
from deployments.engines.scheduling.transfers import Save
from deployments.engines.state import ReplicaState
from deployments.prometheus import Metrics
from deployments.protocol import EngineError, Request
from deployments.replica.tier_metrics import TierMetrics
from router.messages import Proposal

_ids = count()


def next_token(context):
    return crc32(repr(list(context)).encode()) % 5


def expected_output(prompt, max_tokens):
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def letters(word, width=16):
    """Make a prompt with `width` tokens for each letter."""
    return [ord(letter) for letter in word for _ in range(width)]


def make_request(hasher, prompt, max_tokens=1, **fields):
    return Request(
        f"r{next(_ids)}",
        list(prompt),
        hasher.hash(prompt, fields.get("salt", "")),
        max_tokens,
        **fields,
    )


class ToyReplica:
    """A token's KV is the token itself, in four bytes.

    With a `window`, or if it `is_recurrent`, the model also has such layers. A page of theirs holds
    digests of the text up to each token, or one for the last, and every step checks those it reads.
    """

    def __init__(
        self,
        num_blocks=64,
        block_size=16,
        slots=8,
        similarity=0.5,
        algorithm="sha256",
        chunk_size=256,
        ram_similarity=0.5,
        ram_chunks=0,
        disk=(),
        window=0,
        is_recurrent=False,
        state_pages=None,
        **limits,
    ):
        self.hasher = BlockHasher(block_size, algorithm)
        options = CacheOptions(
            chunk_size, slots, similarity, ram_similarity, cache_control_share=0.2
        )
        bookkeeping, self.metrics = Bookkeeping(), Metrics()
        self.store = ChunkStore(
            ChunkSpec(bytes(32), chunk_size, 4),
            TierLimits(ram_chunks * chunk_size * 4, *disk),
            bookkeeping,
            TierMetrics(self.metrics, bookkeeping, chunk_size // block_size),
        )
        groups = [KVGroup("full", block_size, 0, 4 * block_size)]
        groups += [KVGroup("window", block_size, window, 4 * block_size)] if window else []
        groups += [KVGroup("recurrent", block_size, 0, 4)] if is_recurrent else []
        layout = KVLayout(block_size, tuple(groups)) if groups[1:] else None
        self.state = ReplicaState(self.hasher, options, num_blocks, bookkeeping, self.store, layout)
        pages = state_pages or count_pages(self.state.layout, num_blocks, 64)
        self.pages = {
            number: [[0] * (groups[number].page_bytes // 4) for _ in range(count)]
            for number, count in enumerate(pages, 1)
        }
        limits = Limits(**{"max_running": 64, "max_batch_tokens": 256} | limits, state_pages=pages)
        self.scheduler = Scheduler(self.state, limits, self._move)
        self.lifecycle = RequestLifecycle("toy", self.state, self.scheduler.transfers.spill)
        self.pool = self.scheduler.pool
        self.memory = [[None] * block_size for _ in range(num_blocks)]
        self.copies_at_once = True
        self.now = 0.0
        self.active, self.starts, self.outputs = {}, {}, defaultdict(list)
        self.num_computed = 0

    def submit(self, request, proposal=Proposal()):  # noqa: B008
        if request.peer:
            proposal = replace(proposal, peer=request.peer)
        active = self.lifecycle.accept(request, proposal, self.now)
        try:
            self.scheduler.add(active.request, self.now)
        except EngineError:
            self.lifecycle.finish(active, self.now)
            raise
        self.active[request.id] = active
        return active

    def add(self, prompt, max_tokens=1, **fields):
        return self.submit(make_request(self.hasher, prompt, max_tokens, **fields)).request.id

    def abort(self, request_id):
        self.scheduler.remove(request_id, self.now)
        self.lifecycle.finish(self.active.pop(request_id), self.now)

    def step(self, meanwhile=lambda: None):
        step = self.scheduler.plan(self.now)
        meanwhile()
        results = [self._compute(span) for span in step.spans]
        self.now += 0.01
        for request_id, delta in self.scheduler.commit(step, results, self.now).items():
            delta = self.lifecycle.advance(self.active[request_id], delta, self.now)
            self.outputs[request_id] += delta.tokens
            if delta.start:
                self.starts[request_id] = delta.start
            if delta.finish_reason:
                del self.active[request_id]
        if self.copies_at_once:
            self.copy()
        return step

    def copy(self):
        """Carry out the transfers that are pending."""
        while transfers := self.scheduler.transfers.take():
            for transfer in transfers:
                (self._save if isinstance(transfer, Save) else self._restore)(transfer)
            if self.store.disk:
                self.store.disk.flush()

    def metric(self, name, **labels):
        return self.metrics.registry.get_sample_value(f"warmslot_{name}", labels)

    def drain(self):
        for _ in range(10_000):
            if not self.active:
                return
            self.step()
        raise AssertionError("some requests never end")

    def run(self, prompt, max_tokens=1):
        """Serve one request, and return how many of its tokens were cached."""
        return sum(self.found(prompt, max_tokens).values())

    def found(self, prompt, max_tokens=1, **fields):
        """Serve one request, and return where its cached tokens came from."""
        request_id = self.add(prompt, max_tokens, **fields)
        self.drain()
        assert self.outputs[request_id] == expected_output(prompt, max_tokens)
        return {source: n for source, n in self.starts[request_id].found.items() if n}

    def _save(self, save):
        def copy_out(frame):
            data = array("I", [token for block in save.blocks for token in self.memory[block]])
            if (part := save.chunk.part) is not None:
                size = self.state.planner.chunk_size
                whole = [value for group, page in save.pages for value in self.pages[group][page]]
                data = array("I", (whole[part * size :] + [0] * size)[:size])
            frame[: 4 * len(data)] = data.tobytes()
            return 4 * len(data)

        save_chunk(self.store, save.chunk, save.until, copy_out)
        self.scheduler.transfers.end_save(save)

    def _restore(self, restoring):
        def copy_in(frame, chunk, wanted):
            tokens, size = frame.cast("I").tolist(), self.hasher.block_size
            if chunk.part is not None:
                cells = [
                    (page is not None and self.pages[group][page], index)
                    for group, page in restoring.pages
                    for index in range(len(self.pages[group][0]))
                ]
                skipped = chunk.part * self.state.planner.chunk_size
                for (page, index), value in zip(
                    cells[skipped:], tokens[: self.state.planner.chunk_size], strict=False
                ):
                    if page:
                        page[index] = value
                return
            for depth in wanted:
                self.memory[restoring.blocks[depth]] = tokens[(depth - chunk.start) * size :][:size]

        plan = restoring.plan
        deadline = time.monotonic() + plan.patience
        copies = restore_chunks(self.store, plan, deadline, copy_in, lambda: restoring.is_wanted)
        self.scheduler.end_restore(restoring, copies, self.now)

    def _move(self, sources, targets):
        size = self.hasher.block_size
        values = [self.memory[row // size][row % size] for row in sources]
        for row, value in zip(targets, values, strict=True):
            self.memory[row // size][row % size] = value

    def _compute_state(self, span, context, window, pages):
        size = self.hasher.block_size

        def digest(end):
            return crc32(repr(context[:end]).encode())

        if not window:
            assert (
                (span.state is None)
                if not span.start
                else pages[span.state] == [digest(span.start)]
            )
            for end, page in span.new_states:
                pages[page] = [digest(end)]
            return
        for position in range(max(0, span.start + 1 - window), len(context)):
            page = pages[span.window_blocks[position // size]]
            if position >= span.start:
                page[position % size] = digest(position + 1)
            assert page[position % size] == digest(position + 1)

    def _compute(self, span):
        size = self.hasher.block_size
        for position, token in enumerate([*span.tokens, *span.drafts], span.start):
            self.memory[span.blocks[position // size]][position % size] = token
        self.num_computed += len(span.tokens)
        held = [token for block in span.blocks for token in self.memory[block]]
        context, result = held[: span.start + len(span.tokens)], Result()
        for number, pages in self.pages.items():
            self._compute_state(span, context, self.state.layout.groups[number].window, pages)
        children = {
            edge: n for n, edge in enumerate(zip(span.parents, span.drafts, strict=True), 1)
        }
        while span.samples:
            result.tokens.append(next_token(context + result.tokens))
            if (result.leaf, result.tokens[-1]) not in children:
                break
            result.leaf = children[result.leaf, result.tokens[-1]]
        return result
