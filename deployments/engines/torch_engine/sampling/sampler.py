"""From a step's logits to its tokens: row by row on a CPU, and all rows together on a GPU.

Whatever goes wrong with one request, an operator's processor included, fails that request alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from deployments.engines.scheduling.speculation.trees import depths
from deployments.engines.scheduling.step import Result, Span
from deployments.engines.torch_engine.device import download, upload_indices
from deployments.engines.torch_engine.sampling.batch_draw import NO_TOKEN, draw_batch
from deployments.engines.torch_engine.sampling.draw import check, draw, is_greedy
from deployments.engines.torch_engine.sampling.logprobs import compute_scores, read_scores, score
from deployments.engines.torch_engine.sampling.processors import LogitsProcessor
from deployments.protocol import Logprob, Request

_NOT_FINITE = "the logits are not finite, or no token is allowed"


@dataclass(slots=True)
class Walk:
    """Samples as plain decoding would, for as long as the span's tree has each token's logits."""

    span: Span
    root: int  # the row of node 0's logits; node n's is n rows further
    processors: Sequence[LogitsProcessor]
    result: Result
    has_ended: bool = False

    @property
    def row(self) -> int:
        """Where the next token's logits are."""
        return self.root + self.result.leaf

    @property
    def position(self) -> int:
        """Of the next token."""
        return self.span.start + len(self.span.tokens) + len(self.result.tokens)

    def process(self, logits: Tensor) -> Tensor:
        logits = logits.clone()  # Log-probabilities need the original.
        for processor in self.processors:
            logits = processor.apply(logits)
        return logits

    def emit(self, token: int, logprob: Logprob | None) -> None:
        """Add a token, and go to the draft that guessed it. Nothing else advances processors."""
        span, request, result = self.span, self.span.request, self.result
        for processor in self.processors:
            processor.advance(token)
        result.tokens.append(token)
        if logprob is not None:
            result.logprobs.append(logprob)
        if token in span.drafts and token not in request.stop_tokens:
            edges = list(zip(span.parents, span.drafts, strict=True))
            has_room = self.position < len(request.prompt) + request.max_tokens
            if has_room and (result.leaf, token) in edges:
                result.leaf = 1 + edges.index((result.leaf, token))
                return
        self.has_ended = True

    def fail(self, error: Exception) -> None:
        self.result.error, self.has_ended = f"sampling failed: {error}", True


def sample(logits: Tensor, walks: Sequence[Walk]) -> None:
    """Fill in each walk's result from float32 [rows, vocabulary]."""
    if logits.is_cpu:
        sample_each(logits, walks)
    else:
        sample_together(logits, walks)


def sample_each(logits: Tensor, walks: Sequence[Walk]) -> None:
    """Look only at the rows that a walk reaches."""
    rows = logits.numpy()  # numpy's argmax is vectorised, and torch's is not.
    for walk in walks:
        sampling, num_top = walk.span.request.sampling, walk.span.request.logprobs
        try:
            while not walk.has_ended:
                row = rows[walk.row]
                if walk.processors:
                    row = walk.process(logits[walk.row]).float().numpy(force=True)
                token = int(row.argmax())  # A NaN anywhere in the row is its highest.
                if not math.isfinite(highest := float(row[token])):
                    raise ValueError(_NOT_FINITE)
                if not is_greedy(sampling):
                    token = draw(row, highest, sampling, walk.position)
                if num_top is None:
                    walk.emit(token, None)
                else:
                    walk.emit(token, *score(logits[walk.row, None], [token], num_top))
        except Exception as error:
            walk.fail(error)


class _Node(NamedTuple):
    """A row of logits to draw from."""

    request: Request
    position: int
    processed: Tensor | None = None


def sample_together(logits: Tensor, walks: Sequence[Walk]) -> None:
    """Draw in rounds, each with one wait for the device.

    The first round draws at every node of every tree. Only a request with processors needs more,
    one for each accepted draft, since its next logits depend on the token before them.
    """
    _round(logits, walks)
    while walks := [walk for walk in walks if not walk.has_ended]:
        try:
            _round(logits, walks)
        except Exception as error:  # Processors have advanced, so the step cannot be run again.
            for walk in walks:
                walk.fail(error)


def _round(logits: Tensor, walks: Sequence[Walk]) -> None:
    nodes: dict[int, _Node] = {}  # by row
    for walk in walks:
        try:
            nodes |= _known_nodes(logits, walk)
        except Exception as error:
            walk.fail(error)
    tokens, logprobs = _draw_nodes(logits, nodes)
    for walk in walks:
        try:
            while not walk.has_ended and walk.row in tokens:
                if tokens[walk.row] == NO_TOKEN:
                    raise ValueError(_NOT_FINITE)
                walk.emit(tokens[walk.row], logprobs.get(walk.row))
        except Exception as error:
            walk.fail(error)


def _known_nodes(logits: Tensor, walk: Walk) -> dict[int, _Node]:
    """Return the nodes whose logits are final already."""
    request, position = walk.span.request, walk.position
    check(request.sampling)
    if not walk.processors:
        levels = enumerate(depths(walk.span.parents), walk.root)
        return {row: _Node(request, position + depth) for row, depth in levels}
    processed = walk.process(logits[walk.row])
    # A result of the wrong size or device must raise here, where it fails only this request.
    return {walk.row: _Node(request, position, processed.to(logits).view(logits.shape[1]))}


def _draw_nodes(
    logits: Tensor, nodes: dict[int, _Node]
) -> tuple[dict[int, int], dict[int, Logprob]]:
    """Return by row the tokens, and the log-probabilities that are wanted."""
    rows, device = list(nodes), logits.device
    final = logits.index_select(0, upload_indices(rows, device))
    for index, node in enumerate(nodes.values()):
        if node.processed is not None:
            final[index] = node.processed
    samplings = [node.request.sampling for node in nodes.values()]
    tokens = draw_batch(final, samplings, [node.position for node in nodes.values()])

    counts = enumerate(node.request.logprobs for node in nodes.values())
    num_top = {index: count for index, count in counts if count is not None}
    if not num_top:
        return dict(zip(rows, tokens.cpu().tolist(), strict=True)), {}
    scored = [rows[index] for index in num_top]
    scores = compute_scores(
        logits[upload_indices(scored, device)],
        tokens[upload_indices(list(num_top), device)].clamp_(min=0),  # NO_TOKEN is no index.
        max(num_top.values()),
    )
    tokens, *on_host = download(tokens, *scores)
    logprobs = {
        row: Logprob(logprob.value, logprob.top[:count])
        for row, count, logprob in zip(scored, num_top.values(), read_scores(*on_host), strict=True)
    }
    return dict(zip(rows, tokens.tolist(), strict=True)), logprobs
