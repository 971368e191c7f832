"""Tokenises a long text one window at a time, to the same tokens as in one call.

One call cannot be interrupted, and takes hundreds of bytes for each character. Windows overlap, and
are joined where both have the same tokens at the same places, away from the edges that cut them.
"""

from bisect import bisect_left
from collections.abc import Iterator

from tokenizers import Tokenizer
from tokenizers.models import BPE

from deployments.api.admission import charge, checkpoint

WINDOW = 32_768  # characters
_OVERLAP = 1024
_MARGIN = 256  # Near an edge, a word that the edge has cut gets other tokens.
_BYTES_PER_CHAR = 200  # that the tokenizer needs while it works


class _Window:
    def __init__(self, tokenizer: Tokenizer, text: str, start: int, length: int) -> None:
        checkpoint()
        self.start, self.stop = start, min(start + length, len(text))
        # Unlike `encode`, the batch call releases the GIL, so streams flow meanwhile.
        [self._encoding] = tokenizer.encode_batch([text[start : self.stop]], False, False)
        self.ids: list[int] = self._encoding.ids

    def span(self, number: int) -> tuple[int, int]:
        """Return where in the whole text a token begins and ends."""
        first, end = self._encoding.token_to_chars(number) or (0, 0)
        return self.start + first, self.start + end

    def between(self, first: int, last: int) -> range:
        """Return the tokens that end in this part of the text."""
        numbers = range(len(self.ids))
        return range(
            *(bisect_left(numbers, at, key=lambda n: self.span(n)[1]) for at in (first, last))
        )

    def restart_point(self, may_cut_words: bool) -> int | None:
        """Return where the next window can begin: between two words, or else two tokens."""
        numbers = self.between(self.stop - 2 * _OVERLAP, self.stop - _OVERLAP)
        words = self._encoding.word_ids
        ends = [n for n in numbers if words[n : n + 1] != words[n + 1 : n + 2]]
        ends = ends or (list(numbers) if may_cut_words else [])
        return self.span(ends[-1])[1] if ends else None


def encode(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, limit: int
) -> list[int] | None:
    """Return a text's tokens, or None as soon as they are known to be more than `limit`."""
    if len(text) <= WINDOW:
        [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)
    tokens, after = special_tokens(tokenizer) if add_special_tokens else ([], [])
    for window, part in _parts(tokenizer, text):
        tokens += window.ids[part.start : part.stop]
        if len(tokens) > limit:
            return None
    return tokens + after


def token_starts(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Return the character at which each token begins. That is 0 for a token that was added."""
    before, after = special_tokens(tokenizer) if add_special_tokens else ([], [])
    starts = [window.span(number)[0] for window, part in _parts(tokenizer, text) for number in part]
    return [0] * len(before) + starts + [0] * len(after)


def _parts(tokenizer: Tokenizer, text: str) -> Iterator[tuple[_Window, range]]:
    """Yield each window with those of its tokens that count."""
    window, first = _Window(tokenizer, text, 0, WINDOW), 0
    while window.stop < len(text):
        if seam := _find_seam(tokenizer, text, window):
            end, following, start = seam
            yield window, range(first, end)
            window, first = following, start
        else:  # The tokens here depend on text before the overlap, so the window has to grow.
            length = 2 * (window.stop - window.start)
            charge(length * _BYTES_PER_CHAR)
            window = _Window(tokenizer, text, window.start, length)
            charge(-length * _BYTES_PER_CHAR)
    yield window, range(first, len(window.ids))


def _find_seam(tokenizer: Tokenizer, text: str, window: _Window) -> tuple[int, _Window, int] | None:
    """Return the next window, between the numbers that one token has in this window and in that."""
    # A sequence is BPE's if each pair of neighbours is. Other models look at a whole word.
    if (start := window.restart_point(isinstance(tokenizer.model, BPE))) is None:
        return None
    following = _Window(tokenizer, text, start, WINDOW)
    shared = window.stop - _OVERLAP + _MARGIN, window.stop - _MARGIN
    ours, theirs = window.between(*shared), following.between(*shared)
    agree = len(ours) > 1 and _describe(window, ours) == _describe(following, theirs)
    return (ours.start, following, theirs.start) if agree else None


def _describe(window: _Window, numbers: range) -> list[tuple[int, tuple[int, int]]]:
    return [(window.ids[number], window.span(number)) for number in numbers]


def special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before and after any text."""
    sample = tokenizer.encode("a")
    own = [n for n, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
