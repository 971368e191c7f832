"""Log-probabilities in OpenAI's two shapes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from deployments.api.body import dump
from deployments.api.text import Score, Spellings
from deployments.protocol import Logprob

Json = dict[str, object]
Columns = dict[str, Sequence[object] | None]  # a choice's `logprobs`: lists with an item a token

# JSON has no infinity. OpenAI reports this for a token that cannot come.
IMPOSSIBLE = -9999.0


@dataclass(frozen=True)
class LogprobFormat:
    spellings: Spellings
    num_alternatives: int

    def for_chat(self, scores: Sequence[Score]) -> Columns:
        content = [
            self._entry(token, logprob.value)
            | {"top_logprobs": [self._entry(*other) for other in self._alternatives(logprob)]}
            for token, logprob, _ in scores
            if logprob
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, scores: Sequence[Score], shift: int = 0) -> Columns:
        """`shift` is the number of characters before the text that the scores' offsets refer to."""
        return {
            "tokens": [self.spellings[score.token][0] for score in scores],
            "token_logprobs": [score.logprob and _finite(score.logprob.value) for score in scores],
            "top_logprobs": [row and self._table(token, row) for token, row, _ in scores],
            "text_offset": [score.offset + shift for score in scores],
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


class WrittenColumns:
    """Columns that are already JSON text, which takes a tenth of the memory of the objects."""

    def __init__(self, empty: Columns) -> None:
        self._parts = {
            name: None if items is None else list[str]() for name, items in empty.items()
        }

    def extend(self, columns: Columns) -> int:
        """Return the bytes that this added."""
        size = 0
        for name, items in columns.items():
            if items and (parts := self._parts[name]) is not None:
                parts.append(dump(items)[1:-1])
                size += sys.getsizeof(parts[-1])
        return size

    def pieces(self, before: "WrittenColumns | None" = None) -> list[str]:
        """Return the JSON in pieces. Those of `before` come first in each column, uncopied."""
        pieces: list[str] = []
        for name, parts in self._parts.items():
            pieces.append(f'{"," if pieces else "{"}"{name}":')
            if parts is None:
                pieces.append("null")
            else:
                both = [*((before and before._parts[name]) or ()), *parts]
                pieces += ["[", *[piece for part in both for piece in (",", part)][1:], "]"]
        return [*pieces, "}"]


def _finite(value: float) -> float:
    return value if value > IMPOSSIBLE else IMPOSSIBLE  # Unlike `max`, this catches NaN too.
