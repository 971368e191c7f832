"""One step of the engine as plain data: what the scheduler asks for, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cache.profile import Work
from deployments.protocol import Logprob, Request

MAX_DRAFTS = 31


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one request whose KV this step computes."""

    request: Request
    tokens: list[int]
    start: int  # the position of tokens[0]; the KV of all earlier positions is in `blocks`
    blocks: list[int]  # the request's block table, at least long enough for this span
    samples: bool  # the span ends at the newest token, so the next one is wanted
    # The prompt tokens that follow each of `tokens`, if their log-probabilities are wanted.
    targets: Sequence[int] = ()
    # A tree of guesses at what follows a span of one token. That token is node 0, and drafts[i] is
    # node i + 1, a child of the earlier node parents[i]. Node n's KV goes where position
    # `start + n` would, it is rotated as `start` plus its depth, and it sees only its ancestors.
    drafts: Sequence[int] = ()
    parents: Sequence[int] = ()
    # The block table of the windowed layers. Its entries before the window mean nothing.
    window_blocks: list[int] = field(default_factory=list)
    state: int | None = None  # the page that has the recurrent layers' state, unless `start` is 0
    # The pages that get their state after so many tokens in all. The last is at the span's end.
    new_states: Sequence[tuple[int, int]] = ()

    @property
    def decodes(self) -> bool:
        return len(self.tokens) == 1

    @property
    def num_outputs(self) -> int:
        """How many of the last tokens, and of the drafts after them, need logits."""
        return (len(self.tokens) if self.targets else int(self.samples)) + len(self.drafts)


@dataclass(slots=True)
class Step:
    spans: list[Span] = field(default_factory=list)

    @property
    def work(self) -> Work:
        return Work.of(
            (span.start, len(span.tokens) + len(span.drafts), span.decodes) for span in self.spans
        )


@dataclass(slots=True)
class Result:
    """What one span gave."""

    tokens: list[int] = field(default_factory=list)  # empty unless the span samples
    error: str | None = None  # fails this request alone
    leaf: int = 0  # the last node accepted: all tokens but the last are the path to it
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # of the span's targets
