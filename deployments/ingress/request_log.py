"""One line for each request: how it went, or why it was refused. Never its text."""

import json
import logging
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from logging.handlers import QueueHandler, QueueListener, WatchedFileHandler
from pathlib import Path
from typing import Literal

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.api.credentials import read_caller
from deployments.api.errors import ApiError
from deployments.api.refusals import LISTENER
from deployments.config import Settings, StartupError
from deployments.protocol import Delta, Rewritten, Start
from router.router import Decision

logger = logging.getLogger("warmslot.requests")


Refusal = Literal[
    "unauthorized",
    "forbidden",
    "unknown_route",
    "unknown_model",
    "unknown_response",
    "invalid_request",
    "context_length",
    "too_large",
    "too_slow",
    "overloaded",
    "unavailable",
    "shutting_down",
]
_BY_CODE: dict[str | None, Refusal] = {
    "model_not_found": "unknown_model",
    "context_length_exceeded": "context_length",
    "shutting_down": "shutting_down",
    **dict.fromkeys(
        ("response_not_found", "previous_response_not_found", "item_not_found"), "unknown_response"
    ),
}
_BY_STATUS: dict[int, Refusal] = {
    400: "invalid_request",
    401: "unauthorized",
    403: "forbidden",
    404: "unknown_route",
    405: "unknown_route",
    408: "too_slow",
    413: "too_large",
    415: "invalid_request",
    429: "overloaded",
    503: "unavailable",
}
_BACKLOG = 65_536  # lines


class RequestLog(QueueHandler):
    """Has a thread write the lines, so that a slow disk or terminal holds up no request."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(lines := queue.Queue[logging.LogRecord]())
        self._lines, self._has_dropped = lines, False
        self._writer: QueueListener | None = None
        if settings.request_log or settings.log_requests:
            self._writer = QueueListener(lines, _open(settings.request_log))
            self._writer.start()
            logger.addHandler(self)
        logger.setLevel(logging.INFO if self._writer else logging.WARNING)
        logger.propagate = False

    def enqueue(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _BACKLOG:
            self._lines.put(record)
        elif not self._has_dropped:
            self._has_dropped = True
            logging.getLogger(__name__).warning("The request log is too slow, and will lack lines")

    def close(self) -> None:
        """Write the lines that are left."""
        logger.removeHandler(self)
        if writer := self._writer:
            self._writer = None
            writer.stop()
            writer.handlers[0].close()


class _LogFile(WatchedFileHandler):
    """Loses lines while the file cannot be written, and goes on when it can."""

    _has_warned = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # It could not be reopened, which would end the writing thread.
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning("request_log: cannot write %s", self.baseFilename)


def _open(name: str | None) -> logging.Handler:
    if name is None:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        return handler
    try:
        (path := Path(name).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        # Each line is one append, so ingresses can share the file. It is reopened after a rotation.
        return _LogFile(path)
    except OSError as error:
        raise StartupError(f"request_log: cannot write {name}: {error.strerror}") from None


class RefusalLog:
    """Middleware that logs and counts every refusal, whichever route or guard made it."""

    def __init__(self, app: ASGIApp, count: Callable[[Refusal], None]) -> None:
        self._app, self._count = app, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope = dict(scope)
        scope[LISTENER] = partial(self._note, scope)
        await self._app(scope, receive, send)

    def _note(self, scope: Scope, error: ApiError) -> None:
        status = error.status
        if status not in _BY_STATUS or (status, scope["path"][-7:]) == (503, "/health"):
            return  # A probe that finds the server unready has had its answer.
        self._count(reason := _BY_CODE.get(error.code, _BY_STATUS[status]))
        # Not the error's message, which may quote the prompt.
        _write(
            id=Headers(scope=scope).get("x-request-id", "")[:128],
            team=read_caller(scope).team.name or None,
            outcome="refused",
            reason=reason,
            status=status,
            route=f"{scope['method']} {scope['path']}"[:200],
            param=error.param and error.param[:200],
        )


def _write(**line: object) -> None:
    logger.info("%s", json.dumps({"time": round(time.time(), 3)} | line))


@dataclass
class LogEntry:
    """What the ingress sees of one request."""

    trace_id: str  # may be a client's text
    model: str
    rewritten: Rewritten | None = None
    began: float = field(default_factory=time.monotonic)
    decision: Decision | None = None
    routing_s: float = 0.0
    held_s: float = 0.0
    start: Start | None = None
    first_token_s: float | None = None
    output: list[int] = field(default_factory=list)
    outcome: str = "closed"  # by a stop string or a disconnect

    def saw(self, delta: Delta) -> None:
        if delta.start and not self.start:
            self.start, self.first_token_s = delta.start, round(time.monotonic() - self.began, 4)
        self.output += delta.tokens
        self.outcome = delta.finish_reason or self.outcome

    def log(self) -> None:
        if not (self.decision and logger.isEnabledFor(logging.INFO)):
            return
        decision, start = self.decision, self.start
        line = {
            "id": self.trace_id[:128],
            "model": self.model,
            "team": decision.prompt.team.name or None,
            "replica": decision.chosen.replica.id,
            "slot": start.slot if start else decision.slot.number,
            "reason": start.reason if start else decision.slot.reason,
            "prompt_tokens": decision.prompt.num_tokens,
            "predicted_tokens": decision.predicted_tokens,
            "cached_tokens": start and start.cached_tokens,
            "missed": start and start.missed,
            "rewritten": self.rewritten and self.rewritten.place,
            "change": self.rewritten and self.rewritten.change,
            "generated_tokens": len(self.output),
            "outcome": self.outcome,
            "routing_s": round(self.routing_s, 6),
            "held_s": round(self.held_s, 4),
            "first_token_s": self.first_token_s,
            "total_s": round(time.monotonic() - self.began, 4),
        }
        _write(**line)
