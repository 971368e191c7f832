"""The real replica bookkeeping around a toy model, whose answer depends on every KV entry."""

from collections import defaultdict
from itertools import count
from zlib import crc32

from cache.hashing import BlockHasher
from cache.pool import BlockPool
from deployments.engine.interface import Request
from deployments.engine.scheduler import Limits, Scheduler
from deployments.engine.state import ReplicaState
from deployments.engine.step import Result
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
    return Request(f"r{next(_ids)}", list(prompt), hasher.hash(prompt), max_tokens, **fields)


class ToyReplica:
    def __init__(
        self, num_blocks=64, block_size=16, slots=8, similarity=0.5, algorithm="sha256", **limits
    ):
        self.hasher = BlockHasher(block_size, algorithm)
        self.state = ReplicaState(self.hasher, slots, similarity)
        self.pool = BlockPool(num_blocks, self.state.log, self.state.leases)
        limits = Limits(**{"max_running": 64, "max_batch_tokens": 256} | limits)
        self.scheduler = Scheduler(self.pool, self.hasher, limits)
        self.memory = [[None] * block_size for _ in range(num_blocks)]
        self.now = 0.0
        self.visits, self.starts, self.outputs = {}, {}, defaultdict(list)
        self.num_computed = 0

    def submit(self, request, proposal=Proposal()):  # noqa: B008
        self.scheduler.add(request, self.now)
        self.visits[request.id] = visit = self.state.accept(request, proposal, self.now)
        return visit

    def add(self, prompt, max_tokens=1, **fields):
        return self.submit(make_request(self.hasher, prompt, max_tokens, **fields)).request.id

    def abort(self, request_id):
        self.scheduler.remove(request_id, self.now)
        self.state.finish(self.visits.pop(request_id), self.outputs[request_id], self.now)

    def step(self, meanwhile=lambda: None):
        step = self.scheduler.plan(self.now)
        meanwhile()
        results = [self._compute(span) for span in step.spans]
        self.now += 0.01
        for request_id, delta in self.scheduler.commit(step, results, self.now).items():
            self.outputs[request_id] += delta.tokens
            if delta.start:
                self.starts[request_id] = delta.start
                self.state.mark_prefilled(self.visits[request_id])
            if delta.finish_reason:
                self.abort(request_id)
        return step

    def drain(self):
        for _ in range(10_000):
            if not self.visits:
                return
            self.step()
        raise AssertionError("some requests never end")

    def run(self, prompt, max_tokens=1):
        """Serve one request, and return how many of its tokens were cached."""
        request_id = self.add(prompt, max_tokens)
        self.drain()
        assert self.outputs[request_id] == expected_output(prompt, max_tokens)
        return self.starts[request_id].cached_tokens

    def _compute(self, span):
        size = self.hasher.block_size
        for position, token in enumerate(span.tokens, span.start):
            self.memory[span.blocks[position // size]][position % size] = token
        self.num_computed += len(span.tokens)
        context = [token for block in span.blocks for token in self.memory[block]]
        return Result([next_token(context[: span.start + len(span.tokens)])] * span.samples)
