"""Reuses the tokens and the hashes of what a prompt has in common with earlier ones.

A tokenizer cuts a text at its added tokens before it does anything else, so what lies between two
of them has the same tokens wherever it stands. A prompt is cut there into pieces, and each is
looked up by a digest of its text and its salt. So an edit costs only the pieces that it touches.
Hashes depend on all that comes before them, and are looked up a page at a time.
"""

import hashlib
import re
import sys
from array import array
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer

from cache.hashing import BlockHash, BlockHasher, pack_hashes, unpack_hashes
from deployments.api import windows
from deployments.api.admission import checkpoint
from deployments.api.lru import Lru

if TYPE_CHECKING:
    from hashlib import _Hash

MAX_BYTES = 128 * 2**20
LEAST_PIECE = 512  # characters. A shorter one is not worth its look-up, and joins the next.
PAGE_BLOCKS = 64
_BYTES_PER_ENTRY = 250  # beside its value


def feed(digest: "_Hash", data: bytes | memoryview) -> "_Hash":
    """Given more at a time, hashlib would release the GIL, which can take 5 ms to get back."""
    view = memoryview(data).cast("B")
    for start in range(0, len(view), 2047):
        digest.update(view[start : start + 2047])
    return digest


def salted(salt: str | None) -> "_Hash":
    return hashlib.sha256(hashlib.sha256(repr(salt).encode()).digest())


class TokenCache:
    """Safe to share between threads."""

    def __init__(
        self, tokenizer: Tokenizer, markup: Collection[str], max_bytes: int = MAX_BYTES
    ) -> None:
        """`markup` has the added tokens that a template writes. The tokenizer must not change."""
        self._tokenizer = tokenizer
        self.entries = Lru[bytes](max_bytes, lambda value: _BYTES_PER_ENTRY + len(value))
        added = tokenizer.get_added_tokens_decoder().values()
        names = [token.content for token in added]
        cuts = [_alone(t.content, names) for t in added if t.content in markup and _is_plain(t)]
        self._cut = re.compile("|".join([] if tokenizer.encode_special_tokens else cuts) or "(?!)")

    def encode(self, text: str, salt: str, limit: int) -> "array[int] | None":
        """As `windows.encode` does, without the tokens that a tokenizer puts around a text."""
        tokens, scope = array("I"), salted(salt)
        waiting: list[tuple[bytes, str, bytes | None]] = []  # from the first unknown piece on
        num_unknown = 0  # characters
        limit = limit if len(text) > windows.WINDOW else sys.maxsize  # for an exact refusal
        for piece, is_last in self._pieces(text):
            key = feed(scope.copy(), piece.encode(errors="surrogatepass")).digest()
            known = self.entries.get(key)
            if known is not None and not waiting:
                tokens.frombytes(known)
            else:
                waiting.append((key, piece, known))
                num_unknown += len(piece) if known is None else 0
            if waiting and (is_last or num_unknown >= windows.WINDOW):
                if not self._encode_waiting(waiting, tokens, limit):
                    return None
                waiting, num_unknown = [], 0
        return tokens

    def hash(self, hasher: BlockHasher, tokens: "array[int]", salt: str) -> list[BlockHash]:
        """As `hasher.hash` does."""
        parent, size, view = hasher.root(salt), PAGE_BLOCKS * hasher.block_size, memoryview(tokens)
        pages, num_paged = [], len(tokens) // size * size
        for start in range(0, num_paged, size):
            key = feed(hashlib.sha256(parent), view[start : start + size]).digest()
            if (page := self.entries.get(key)) is None:
                page = pack_hashes(hasher.chain(parent, tokens[start : start + size]))
                self.entries.put(key, page)
            pages.append(page)
            parent = page[-len(parent) :]
        hashes = unpack_hashes(b"".join(pages), len(pages) * PAGE_BLOCKS)
        return hashes + hasher.chain(parent, tokens[num_paged:])

    def _pieces(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yield each, and whether it is the last. All but the first begin with an added token."""
        start = 0
        while found := self._cut.search(text, start + LEAST_PIECE):
            yield text[start : found.start()], False
            start = found.start()
        yield text[start:], True

    def _encode_waiting(
        self, pieces: list[tuple[bytes, str, bytes | None]], tokens: "array[int]", limit: int
    ) -> bool:
        """Add the pieces' tokens, and say whether there may still be no more than `limit`."""
        checkpoint()
        short = [text for _, text, known in pieces if known is None and len(text) <= windows.WINDOW]
        encodings = iter(self._tokenizer.encode_batch_fast(short, add_special_tokens=False))
        for key, text, known in pieces:
            if known is None:
                if len(text) <= windows.WINDOW:
                    fresh: list[int] | None = next(encodings).ids
                else:
                    fresh = windows.encode(self._tokenizer, text, False, limit)
                if fresh is None:
                    return False
                known = array("I", fresh).tobytes()
                if len(text) >= LEAST_PIECE:
                    self.entries.put(key, known)
            tokens.frombytes(known)
        return len(tokens) <= limit


def _is_plain(token: AddedToken) -> bool:
    """Say whether it neither depends on the text before it, nor changes that text's tokens."""
    has_rules = token.normalized or token.lstrip or token.single_word
    return not has_rules and bool(re.match(r"[^\w\s]", token.content))


def _alone(name: str, names: Collection[str]) -> str:
    """Return a pattern for a token's name, where no other name could be found instead."""
    pattern = re.escape(name)
    for other in names:
        if other != name and other.startswith(name):
            pattern += f"(?!{re.escape(other[len(name) :])})"
        for at in (at for at in range(1, len(other)) if other[at] == name[0]):
            if other.startswith(name, at) or name.startswith(other[at:]):
                pattern += f"(?<!{re.escape(other[:at] + name)})"
    return pattern
