"""A local server's end of its watchdog, which sees to it that the server works or exits.

The watchdog is a process (`watchdog_process.py`), because the server's own threads may be stuck in
Ray, or killed.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from deployments.startup import watchdog_process
from deployments.startup.ray_home import remove_home
from deployments.startup.watchdog_process import RELEASED, report


class Watchdog:
    """Make it on the main thread. It watches for the rest of this process's life."""

    def __init__(self, home: Path, probe_period_s: float = 5) -> None:
        self._home, self._probe_period_s = home, probe_period_s
        self._probes: list[threading.Thread] = []
        self._releasing, self._released = threading.Event(), threading.Event()
        self._socket, far_end = socket.socketpair()
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)  # It is written to even when no Python handler can run.
        arguments = map(str, (os.getpid(), signals, home))
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", watchdog_process.__name__, *arguments],
                stdin=far_end.fileno(),
                pass_fds=[signals],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Out of reach of a signal to the server's whole group.
            )
        os.close(signals)
        threading.Thread(target=self._obey, name="watchdog", daemon=True).start()

    def expect(self, cause: str, seconds: float) -> None:
        """End the server for this cause after `seconds`, unless this is repeated or cancelled."""
        self._send("expect", cause, seconds)

    def cancel(self, cause: str) -> None:
        self._send("cancel", cause)

    def probe(self, works: Callable[[], object], cause: str, seconds: float) -> None:
        """End the server once `works` has only hung, raised or returned false for `seconds`."""
        cause = f"{cause} for {seconds:.0f} s"

        def repeat() -> None:
            while not self._releasing.wait(self._probe_period_s):
                with suppress(Exception):
                    if works():
                        self.expect(cause, seconds)

        self.expect(cause, seconds)
        self._probes.append(threading.Thread(target=repeat, name="probe", daemon=True))
        self._probes[-1].start()

    def limit_stop(self, drain_s: float, exit_s: float) -> None:
        """Allow `exit_s` for a stop, and `drain_s` more after a single SIGTERM."""
        self._send("limit_stop", drain_s, exit_s)

    def release(self) -> None:
        """Say that Ray may end, and that we will exit. If Ray has died, this never returns."""
        self._releasing.set()
        self._send("release")
        self._released.wait(60)  # The watchdog itself may be frozen.
        for thread in self._probes:
            thread.join()  # A call to Ray after its shutdown would start another Ray.

    def _send(self, *message: object) -> None:
        with suppress(OSError):  # `_obey` deals with a watchdog that is gone.
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _obey(self) -> None:
        order = b""
        with suppress(OSError):
            while (order := self._socket.recv(1)) == RELEASED:
                self._released.set()
        if self._released.is_set() and order in (b"", RELEASED):
            return
        if not order:
            report("its watchdog process has died")
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):  # Ray's complaints about what follows would bury the cause.
            os.dup2(nowhere, descriptor)
        remove_home(self._home)
        os._exit(1)
