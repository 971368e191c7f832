"""A request's progress inside the scheduler."""

from array import array
from dataclasses import dataclass, field

from cache.events import Source
from cache.hashing import BlockHash
from deployments.protocol import Delta, PackedLogprobs, Request
from router.misses import Lookup


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    rank: tuple[float, int]  # the lowest is served first and preempted last
    tokens: "array[int]"  # the prompt, then the output
    hashes: list[BlockHash]
    blocks: list[int] = field(default_factory=list)
    # Tokens with committed KV. This one counter governs hashing, events and saves.
    num_computed: int = 0
    num_saved: int = 0  # tokens whose whole chunks have been offered to the tiers
    num_ever_computed: int = 0  # before its preemptions
    # If the model has state: the points from which a later prompt is likely to go on, in blocks,
    # and those of them whose state is still to be offered to the tiers.
    points: set[int] = field(default_factory=set)
    unsaved_points: set[int] = field(default_factory=set)
    lookup: Lookup = field(default_factory=Lookup)
    work: range = range(0)  # the positions that it is expected to compute, while it waits
    awaited_prefix: bool = False  # It was held back while another request computed its prefix.
    num_restoring: int = 0  # where the restore that it waits for will end
    is_caching: bool = True  # until the cache is cleared under it
    # Its cached tokens by source, as of its first admission. A preemption does not change them.
    found: dict[Source, int] = field(default_factory=dict)
    prompt_logprobs: PackedLogprobs = field(default_factory=PackedLogprobs)

    @property
    def is_scoring(self) -> bool:
        """Say whether it still needs logits for its prompt, which no cache can give."""
        return self.request.prompt_logprobs and not self.num_generated

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def append(self, tokens: list[int]) -> Delta:
        """Add tokens to the output, as far as the answer's end."""
        request = self.request
        room = request.max_tokens - self.num_generated
        delta = Delta(tokens[:room], "length" if len(tokens) >= room else None)
        if not request.stop_tokens.isdisjoint(delta.tokens):
            end = next(n for n, token in enumerate(tokens, 1) if token in request.stop_tokens)
            delta = Delta(tokens[:end], "stop")
        self.tokens.extend(delta.tokens)
        return delta
