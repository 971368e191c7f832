"""Gives the prompts of a team that has had little a step to themselves, as our scheduler does.

vLLM's priority orders only its queue. A prompt that has begun would still go first.
"""

from collections.abc import Container
from math import inf
from typing import Any

from vllm.v1.request import RequestStatus

_SHORT_SECONDS = 60  # for which steps stay short after an urgent prompt
# The next one waits for the step that runs, and for the one that vLLM has scheduled ahead.
_SHORTENING = 4


class Urgency:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self._short_until = max_tokens, -inf
        self._urgent: dict[Any, int] = {}  # vLLM's requests, and the tokens that each will compute

    def add(self, request: Any, num_tokens: int, now: float) -> None:
        self._urgent[request], self._short_until = num_tokens, now + _SHORT_SECONDS

    def make_way(self, running: list[Any], step: int, now: float) -> int:
        """Return the most tokens for the step with this number. Others may have to sit it out."""
        self._urgent = {r: count for r, count in self._urgent.items() if _count_left(r, count)}
        if not (ready := self._ready()):
            short = max(self._max_tokens // _SHORTENING, len(running) + self._max_tokens // 8, 1)
            return min(short, self._max_tokens) if now < self._short_until else self._max_tokens
        wanted = sum(_count_left(request, self._urgent[request]) for request in ready)
        for request in running:
            if request not in self._urgent and (
                wanted <= self._max_tokens or request.is_prefill_chunk
            ):
                request.next_decode_eligible_step = max(request.next_decode_eligible_step, step + 1)
        return min(wanted, self._max_tokens)

    def scheduled(self, request_ids: Container[str]) -> None:
        """One that found no room must wait like any other, or nothing would ever make room."""
        if not any(request.request_id in request_ids for request in self._ready()):
            for request in self._ready():
                del self._urgent[request]

    def _ready(self) -> list[Any]:
        return [r for r in self._urgent if r.status != RequestStatus.WAITING_FOR_REMOTE_KVS]


def _count_left(request: Any, expected: int) -> int:
    if request.is_finished():
        return 0
    left: int = max(0, request.num_prompt_tokens - request.num_computed_tokens)
    return left if request.num_computed_tokens else expected
