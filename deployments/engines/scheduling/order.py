"""The order of a replica's queue, on either engine."""

from collections.abc import Sequence

from deployments.protocol import Request
from router.policy import AGING

_PRIORITY_SECONDS = 60  # the most that a priority moves a request, either way, so none starves


def virtual_arrival(request: Request, now: float, prefill_seconds: float) -> float:
    """Return the time by which a request is queued: shortest job first, with aging.

    A prompt that takes 3 s queues as if it had come 6 s later. Shorter ones overtake it for those
    6 s, and after that none does.
    """
    shift = _PRIORITY_SECONDS * request.priority / (abs(request.priority) + 1)
    shift -= _PRIORITY_SECONDS * request.is_urgent
    return now + shift + request.yield_s + AGING * prefill_seconds


def split_queue(
    prompts: Sequence[tuple[Request, range]],
) -> tuple[tuple[range, ...], tuple[range, ...]]:
    """Return what is left of the ordinary prompts, and of those that yield to them."""
    return (
        tuple(left for request, left in prompts if not request.yield_s),
        tuple(left for request, left in prompts if request.yield_s),
    )
