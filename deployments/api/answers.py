"""Remembers the tokens of recent answers, so that one which comes back unchanged is cached.

A model can write a word in other tokens than the tokenizer would give it. The cache holds the
model's, so a prompt that repeats the answer is given those. Tokens are only ever exchanged for
others with the very same bytes, so the model sees the same text.

An answer is filed under a hash of its salt and of its prompt up to the last added token. No later
text can change the tokens before an added token, so every later prompt has that same start.
"""

from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from deployments.api.admission import checkpoint
from deployments.api.lru import Lru
from deployments.api.text import Spellings
from deployments.api.token_cache import feed, salted

MAX_BYTES = 64 * 2**20
_MAX_ANSWERS = 128  # to one prompt
_MAX_LEAD = 1024  # tokens between the last added token and the answer
_BYTES_PER_ANSWER = 400  # beside its tokens

Remember = Callable[[Sequence[int]], None]


class RememberedAnswer(NamedTuple):
    key: bytes
    tokens: "array[int]"  # from the prompt's last added token on


class RememberedAnswers:
    """Any thread may respell, and one at a time may add."""

    def __init__(
        self,
        spellings: Spellings,
        added: Collection[int],
        special: Collection[int],
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._spellings, self._special = spellings, special
        self._is_added = np.isin(np.arange(max(added, default=0) + 2), list(added))
        self.kept = Lru(max_bytes, _size)
        self.share: Callable[[RememberedAnswer], None] | None = None  # with the other ingresses

    def respell(self, prompt: "array[int]", salt: str | None) -> tuple["array[int]", Remember]:
        """Return the prompt with the model's own tokens, and a way to remember its answer."""
        spelled = array("I")
        done, start, key = 0, 0, b""
        for start, key in self._keys(prompt, salt):
            if start >= done and (answers := self.kept.get(key)):
                checkpoint()
                matches = (self._match(answer, prompt, start) for answer in answers)
                end, tokens = max(matches, key=lambda match: match[0])
                spelled += prompt[done:start] + tokens
                done = end
        spelled += prompt[done:]
        if not key or len(prompt) - start > _MAX_LEAD:
            return spelled, lambda _: None
        return spelled, partial(self._remember, key, prompt[start:])

    def add(self, answer: RememberedAnswer) -> None:
        if answer.tokens not in (before := self.kept.get(answer.key) or ()):
            self.kept.put(answer.key, (*before[1 - _MAX_ANSWERS :], answer.tokens))

    def _keys(self, prompt: "array[int]", salt: str | None) -> Iterator[tuple[int, bytes]]:
        """Yield the place after each added token, with a hash of all that comes before it."""
        digest, tokens, hashed = salted(salt), memoryview(prompt), 0
        is_added = self._is_added.take(np.frombuffer(prompt, np.uint32), mode="clip")
        for end in (np.flatnonzero(is_added) + 1).tolist():
            yield end, feed(digest, tokens[hashed:end]).digest()
            hashed = end

    def _match(
        self, answer: "array[int]", prompt: "array[int]", at: int
    ) -> tuple[int, "array[int]"]:
        """Return how far the prompt repeats an answer, and the answer's tokens for that part."""
        if prompt[at : at + len(answer)] == answer:
            return at + len(answer), answer
        matched = at, 0
        taken, ours, theirs = 0, b"", b""  # The bytes are those since both last ended a token.
        while (taken < len(answer) or ours) and at < len(prompt):
            if not (ours or theirs) and answer[taken] == prompt[at]:
                taken, at = taken + 1, at + 1
            else:
                if len(ours) > len(theirs):
                    token, at = prompt[at], at + 1
                    theirs += self._spellings[token][1]
                elif taken < len(answer):
                    token, taken = answer[taken], taken + 1
                    ours += self._spellings[token][1]
                else:
                    break
                # A special token must neither become text, nor come from text.
                is_same = ours.startswith(theirs) or theirs.startswith(ours)
                if token in self._special or not is_same:
                    break
            if ours == theirs:
                matched, ours, theirs = (at, taken), b"", b""
        return matched[0], answer[: matched[1]]

    def _remember(self, key: bytes, lead: "array[int]", tokens: Sequence[int]) -> None:
        self.add(answer := RememberedAnswer(key, lead + array("I", tokens)))
        if self.share:
            self.share(answer)


def _size(answers: tuple["array[int]", ...]) -> int:
    return sum(_BYTES_PER_ANSWER + 4 * len(answer) for answer in answers)
