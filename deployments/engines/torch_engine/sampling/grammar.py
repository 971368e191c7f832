"""Structured output: a processor that allows only what a grammar does."""

from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer, grammar_from
from llguidance.hf import from_tokenizer
from torch import Tensor

from deployments.engines.torch_engine.device import upload
from deployments.protocol import InvalidRequestError, Request
from deployments.startup.tokenizer import load_tokenizer


class GrammarMask:
    def __init__(self, matcher: LLMatcher, stop_tokens: frozenset[int]) -> None:
        self._matcher = matcher
        self._stop_tokens = stop_tokens

    def apply(self, logits: Tensor) -> Tensor:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():  # Its own message would quote the client's text.
            raise ValueError("the grammar became too complex to follow")
        banned = np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool)
        if self._matcher.is_accepting():
            banned[list(self._stop_tokens)] = False
        return logits.masked_fill_(upload(torch.from_numpy(banned), logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        if token not in self._stop_tokens:
            self._matcher.consume_token(token)


class Grammars:
    """A processor factory. It can take a while, so it must not be called on the step loop."""

    def __init__(self, model_dir: Path, vocab_size: int) -> None:
        self._model_dir, self._vocab_size = model_dir, vocab_size
        self._compiled = lru_cache(maxsize=128)(self._compile)

    def __call__(self, request: Request) -> GrammarMask | None:
        if request.sampling.grammar is None:
            return None
        return GrammarMask(
            self._compiled(request.sampling.grammar).deep_copy(), request.stop_tokens
        )

    def warm_up(self) -> None:
        """Load the tokenizer now. It holds the GIL for a second, and would pause all streams."""
        with suppress(Exception):  # Only a request for a grammar fails without one.
            _ = self._tokenizer

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokenizer = load_tokenizer(self._model_dir)
        size = max(self._vocab_size, len(tokenizer))  # Gemma 3 has a token that its model lacks.
        return from_tokenizer(tokenizer, size)  # type: ignore[arg-type]

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar_from("lark", grammar), log_level=0)
        if matcher.is_error():
            raise InvalidRequestError(f"The grammar is not valid: {matcher.get_error()[:500]}")
        return matcher
