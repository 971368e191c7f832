"""Log-probabilities in OpenAI's two shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from deployments.api.text import Score, Spellings
from deployments.protocol import Logprob

Json = dict[str, object]

# JSON has no infinity. OpenAI reports this for a token that cannot come.
IMPOSSIBLE = -9999.0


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
