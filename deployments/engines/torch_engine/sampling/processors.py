"""Logits processors. Each belongs to one request, so nothing about the batch can concern it."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from deployments.engines.torch_engine.device import upload, upload_indices
from deployments.protocol import Request


class LogitsProcessor(Protocol):
    def apply(self, logits: Tensor) -> Tensor:
        """Return the next token's logits, [vocabulary] in float32. May change them in place."""
        ...

    def advance(self, token: int) -> None:
        """Called exactly once for each token that the request emits."""
        ...


ProcessorFactory = Callable[[Request], LogitsProcessor | None]


def built_in(request: Request) -> list[LogitsProcessor]:
    """Return only what the request asks for, in vLLM's order."""
    sampling = request.sampling
    processors: list[LogitsProcessor] = []
    if sampling.logit_bias:
        processors.append(LogitBias(sampling.logit_bias))
    if sampling.min_tokens:
        processors.append(MinTokens(sampling.min_tokens, request.stop_tokens))
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenalty(sampling.repetition_penalty, request.prompt))
    if sampling.presence_penalty or sampling.frequency_penalty:
        processors.append(OutputPenalties(sampling.presence_penalty, sampling.frequency_penalty))
    return processors


class LogitBias:
    def __init__(self, bias: dict[int, float]) -> None:
        self._tokens = torch.tensor(list(bias))
        self._values = torch.tensor(list(bias.values()), dtype=torch.float32)

    def apply(self, logits: Tensor) -> Tensor:
        tokens, values = upload(self._tokens, logits.device), upload(self._values, logits.device)
        return logits.index_add_(0, tokens, values)

    def advance(self, token: int) -> None:
        pass


class MinTokens:
    def __init__(self, count: int, stop_tokens: Iterable[int]) -> None:
        self._num_missing = count
        self._stop_tokens = list(stop_tokens)

    def apply(self, logits: Tensor) -> Tensor:
        if self._num_missing > 0:
            logits.index_fill_(0, upload_indices(self._stop_tokens, logits.device), -torch.inf)
        return logits

    def advance(self, token: int) -> None:
        self._num_missing -= 1


class RepetitionPenalty:
    """Scales the logits of the tokens in the prompt or the output."""

    def __init__(self, penalty: float, prompt: Iterable[int]) -> None:
        self._penalty = penalty
        self._seen = set(prompt)
        self._tokens = torch.tensor(list(self._seen))

    def apply(self, logits: Tensor) -> Tensor:
        tokens = upload(self._tokens, logits.device)
        seen = logits[tokens]
        logits[tokens] = torch.where(seen > 0, seen / self._penalty, seen * self._penalty)
        return logits

    def advance(self, token: int) -> None:
        if token not in self._seen:
            self._seen.add(token)
            self._tokens = torch.cat([self._tokens, self._tokens.new_tensor([token])])


class OutputPenalties:
    """OpenAI's presence and frequency penalties, which count the output only."""

    def __init__(self, presence: float, frequency: float) -> None:
        self._presence, self._frequency = presence, frequency
        self._counts: Counter[int] = Counter()

    def apply(self, logits: Tensor) -> Tensor:
        tokens = upload_indices(list(self._counts), logits.device)
        counts = upload_indices(list(self._counts.values()), logits.device)
        logits[tokens] -= self._presence + self._frequency * counts
        return logits

    def advance(self, token: int) -> None:
        self._counts[token] += 1
