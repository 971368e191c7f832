"""What a local server has promised its watchdog, and by when. It reads no clock."""

import signal


class Deadlines:
    def __init__(self) -> None:
        self._now = 0.0
        self._due: dict[str, float] = {}  # by the cause to report when the time has passed
        self._drain_s, self._exit_s = 0.0, 60.0
        self._is_stopping = False

    def advance(self, seconds: float) -> None:
        self._now += seconds

    def missed(self) -> str | None:
        return next((cause for cause, due in self._due.items() if due <= self._now), None)

    def expect(self, cause: str, seconds: float) -> None:
        if not self._is_stopping:
            self._due[cause] = self._now + seconds

    def cancel(self, cause: str) -> None:
        self._due.pop(cause, None)

    def limit_stop(self, drain_s: float, exit_s: float) -> None:
        self._drain_s, self._exit_s = drain_s, exit_s

    def signalled(self, number: int) -> None:
        if number == signal.SIGTERM and not self._is_stopping:
            self._stop_within(self._drain_s + self._exit_s)
        elif number in (signal.SIGTERM, signal.SIGINT):
            self._stop_within(self._exit_s)

    def release(self) -> None:
        self._stop_within(self._exit_s)

    def _stop_within(self, seconds: float) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._due.clear()  # A server that drains is unhealthy on purpose.
        self._due.setdefault(f"it did not stop within {seconds:g} s", self._now + seconds)
