"""One line for each request: where it went, why, and what it found. Never its text."""

import json
import logging
import time
from dataclasses import dataclass, field

from deployments.protocol import Delta, Start
from router.router import Decision

logger = logging.getLogger("warmslot.requests")


def enable() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


@dataclass
class LogEntry:
    """What the ingress sees of one request."""

    trace_id: str  # may be a client's text
    began: float = field(default_factory=time.monotonic)
    decision: Decision | None = None
    routing_s: float = 0.0
    start: Start | None = None
    first_token_s: float | None = None
    num_generated: int = 0
    outcome: str = "closed"  # by a stop string or a disconnect

    def saw(self, delta: Delta) -> None:
        if delta.start and not self.start:
            self.start, self.first_token_s = delta.start, round(time.monotonic() - self.began, 4)
        self.num_generated += len(delta.tokens)
        self.outcome = delta.finish_reason or self.outcome

    def log(self) -> None:
        if not (self.decision and logger.isEnabledFor(logging.INFO)):
            return
        decision, start = self.decision, self.start
        line = {
            "id": self.trace_id[:128],
            "replica": decision.chosen.replica.id,
            "slot": start.slot if start else decision.slot.number,
            "reason": start.reason if start else decision.slot.reason,
            "prompt_tokens": decision.prompt.num_tokens,
            "predicted_tokens": decision.predicted_tokens,
            "cached_tokens": start and start.cached_tokens,
            "missed": start and start.missed,
            "generated_tokens": self.num_generated,
            "outcome": self.outcome,
            "routing_s": round(self.routing_s, 6),
            "first_token_s": self.first_token_s,
            "total_s": round(time.monotonic() - self.began, 4),
        }
        logger.info("%s", json.dumps(line))
