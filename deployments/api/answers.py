"""Remembers the tokens of recent answers, so that one which comes back unchanged is cached.

A model can write a word in other tokens than the tokenizer would give it. The cache holds the
model's, so a prompt that repeats the answer is given those. Tokens are only ever exchanged for
others with the very same bytes, so the model sees the same text.

An answer is filed under a hash of its salt and of its prompt up to the last added token. No later
text can change the tokens before an added token, so every later prompt has that same start.
"""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from deployments.api.admission import checkpoint
from deployments.api.text import Spellings

MAX_BYTES = 64 * 2**20
_MAX_ANSWERS = 128  # to one prompt
_MAX_LEAD = 1024  # tokens between the last added token and the answer
_BYTES_PER_ANSWER = 400  # beside its tokens

Remember = Callable[[Sequence[int]], None]


class RememberedAnswers:
    """Safe to share between threads."""

    def __init__(
        self,
        spellings: Spellings,
        added: Collection[int],
        special: Collection[int],
        max_bytes: int = MAX_BYTES,
    ) -> None:
        self._spellings, self._added, self._special = spellings, frozenset(added), special
        self._max_bytes = max_bytes
        self._answers: OrderedDict[bytes, tuple[Sequence[int], ...]] = OrderedDict()
        self._lock = threading.Lock()
        self.num_bytes = 0

    def respell(self, prompt: list[int], salt: str | None) -> tuple[list[int], Remember]:
        """Return the prompt with the model's own tokens, and a way to remember its answer."""
        spelled: list[int] = []
        done, start, key = 0, 0, b""
        for start, key in self._keys(prompt, salt):
            if start >= done and (answers := self._look_up(key)):
                checkpoint()
                matches = (self._match(answer, prompt, start) for answer in answers)
                end, tokens = max(matches, key=lambda match: match[0])
                spelled += [*prompt[done:start], *tokens]
                done = end
        spelled += prompt[done:]
        if not key or len(prompt) - start > _MAX_LEAD:
            return spelled, lambda _: None
        return spelled, partial(self._remember, key, prompt[start:])

    def _keys(self, prompt: list[int], salt: str | None) -> Iterator[tuple[int, bytes]]:
        """Yield the place after each added token, with a hash of all that comes before it."""
        digest = hashlib.blake2b(hashlib.sha256(repr(salt).encode()).digest(), digest_size=16)
        tokens, hashed = memoryview(array("I", prompt)), 0
        for end in [at for at, token in enumerate(prompt, 1) if token in self._added]:
            digest.update(tokens[hashed:end])
            hashed = end
            yield end, digest.digest()

    def _match(self, answer: Sequence[int], prompt: list[int], at: int) -> tuple[int, list[int]]:
        """Return how far the prompt repeats an answer, and the answer's tokens for that part."""
        if prompt[at : at + len(answer)] == (whole := list(answer)):
            return at + len(answer), whole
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
        return matched[0], whole[: matched[1]]

    def _look_up(self, key: bytes) -> tuple[Sequence[int], ...]:
        with self._lock:
            if key in self._answers:
                self._answers.move_to_end(key)
            return self._answers.get(key, ())

    def _remember(self, key: bytes, lead: list[int], tokens: Sequence[int]) -> None:
        answer = array("I", lead) + array("I", tokens)
        with self._lock:
            before = self._answers.pop(key, ())
            kept = before if answer in before else (*before[1 - _MAX_ANSWERS :], answer)
            self._answers[key] = kept
            self.num_bytes += _size(kept) - _size(before)
            while self.num_bytes > self._max_bytes:
                self.num_bytes -= _size(self._answers.popitem(last=False)[1])


def _size(answers: tuple[Sequence[int], ...]) -> int:
    return sum(_BYTES_PER_ANSWER + 4 * len(answer) for answer in answers)
