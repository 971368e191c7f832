"""Log-probabilities in OpenAI's two shapes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import Tokenizer

from deployments.protocol import Logprob

Json = dict[str, object]

# JSON has no infinity. OpenAI reports this for a token that cannot come.
IMPOSSIBLE = -9999.0

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}


class Score(NamedTuple):
    token: int
    logprob: Logprob | None  # A prompt's first token has none.
    offset: int  # where the token begins in the choice's text


class Spellings(dict[int, tuple[str, bytes]]):
    """Each token's name and exact bytes, worked out when first asked for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Decoded first, as SentencePiece drops the space that begins a text.
        self._lead = tokenizer.encode("a", add_special_tokens=False).ids

    def __missing__(self, token: int) -> tuple[str, bytes]:
        data = self._bytes(token)
        try:
            name = data.decode()
        except UnicodeDecodeError:  # Part of a character. As U+FFFD, all such would be alike.
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        self[token] = name, data
        return name, data

    def _bytes(self, token: int) -> bytes:
        tokenizer = self._tokenizer
        text: str = tokenizer.decode([*self._lead, token], skip_special_tokens=False)
        text = text.removeprefix(tokenizer.decode(self._lead, skip_special_tokens=False))
        if "\ufffd" in text:
            piece = tokenizer.id_to_token(token) or ""
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if all(char in _BYTE_OF for char in piece):
                return bytes(_BYTE_OF[char] for char in piece)
        return text.encode()


@dataclass(frozen=True)
class LogprobFormat:
    spellings: Spellings
    num_alternatives: int

    def for_chat(self, scores: Sequence[Score]) -> Json:
        content = [
            self._entry(token, logprob.value)
            | {"top_logprobs": [self._entry(*other) for other in self._alternatives(logprob)]}
            for token, logprob, _ in scores
            if logprob
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scores: Sequence[Score], shift: int, echoed: Sequence[Score]) -> Json:
        """`scores` follow `echoed`, whose text has `shift` characters."""
        both = [*echoed, *scores]
        return {
            "tokens": [self.spellings[score.token][0] for score in both],
            "token_logprobs": [score.logprob and _finite(score.logprob.value) for score in both],
            "top_logprobs": [logprob and self._table(token, logprob) for token, logprob, _ in both],
            "text_offset": [s.offset for s in echoed] + [s.offset + shift for s in scores],
        }

    def _alternatives(self, logprob: Logprob) -> list[tuple[int, float]]:
        return logprob.top[: self.num_alternatives]

    def _entry(self, token: int, value: float) -> Json:
        name, data = self.spellings[token]
        return {"token": name, "logprob": _finite(value), "bytes": list(data)}

    def _table(self, chosen: int, logprob: Logprob) -> dict[str, float]:
        table: dict[str, float] = {}
        for token, value in (*self._alternatives(logprob), (chosen, logprob.value)):
            table.setdefault(self.spellings[token][0], _finite(value))  # The best of one name.
        return table


def _finite(value: float) -> float:
    return value if value > IMPOSSIBLE else IMPOSSIBLE  # Unlike `max`, this catches NaN too.
