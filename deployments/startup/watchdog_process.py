"""The process that ends a broken local server, says why, and leaves nothing of it behind."""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from deployments.startup.ray_home import is_alive, remove_home
from deployments.startup.watchdog_deadlines import Deadlines

RELEASED, EXIT = b"r", b"x"  # all that it ever says to the server

# Ray restarts neither of these, and nothing else can be restarted without them.
_VITAL = {"gcs_server": "Ray's GCS", "raylet": "Ray's raylet"}
_KILLED = "its main process has died"
_TICK_SECONDS = 0.5
_OBEY_SECONDS = 5


def report(cause: str) -> None:
    with suppress(OSError):
        if select.select([], [2], [], 5)[1]:  # A pipe that nobody reads must not hold us up.
            os.write(2, f"warmslot: the server exits because {cause}\n".encode())


class _Watch:
    def __init__(self, server: psutil.Process, channel: socket.socket, signals: int) -> None:
        self._server, self._channel, self._signals = server, channel, signals
        self._deadlines = Deadlines()
        self._vital: dict[str, psutil.Process] = {}
        self._unread = b""
        self._asks_release = self._is_released = self._has_left = False

    def wait_for_fault(self) -> str | None:
        """Return what is wrong, or nothing if the server has exited as it should."""
        while True:
            began = time.monotonic()
            self._listen()
            # The order matters: Ray's processes also die when the server does.
            dead = None if self._is_released else self._find_dead()
            if self._has_left or not is_alive(self._server):
                return None if self._is_released else _KILLED
            if dead:
                return f"{dead} has died"
            if self._asks_release and not self._is_released:
                self._is_released = True
                self._say(RELEASED)
            # Time does not count while the server is suspended (Ctrl-Z), or we are (docker pause).
            if not self._is_suspended():
                self._deadlines.advance(min(time.monotonic() - began, 4 * _TICK_SECONDS))
            if cause := self._deadlines.missed():
                return cause

    def end_server(self) -> None:
        """Have it exit with status 1, or kill it if not even that thread of it can run."""
        self._say(EXIT)
        deadline = time.monotonic() + _OBEY_SECONDS
        while is_alive(self._server) and time.monotonic() < deadline:
            time.sleep(0.02)
        with suppress(psutil.NoSuchProcess):
            self._server.kill()

    def _listen(self) -> None:
        sources = [self._channel.fileno(), self._signals]
        ready = select.select(sources, [], [], _TICK_SECONDS)[0]
        if self._channel.fileno() in ready:
            received = b""
            with suppress(OSError):
                received = self._channel.recv(65536)
            self._has_left = not received
            *lines, self._unread = (self._unread + received).split(b"\n")
            for line in lines:
                name, *arguments = json.loads(line)
                self._asks_release |= name == "release"
                getattr(self._deadlines, name)(*arguments)
        if self._signals in ready:
            for number in os.read(self._signals, 64):
                self._deadlines.signalled(number)

    def _find_dead(self) -> str | None:
        if len(self._vital) < len(_VITAL):
            with suppress(psutil.NoSuchProcess):
                for child in self._server.children():  # One that has died is listed, as a zombie.
                    if name := _VITAL.get(child.name()):
                        self._vital[name] = child
        return next((name for name, process in self._vital.items() if not is_alive(process)), None)

    def _is_suspended(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._server.status() == psutil.STATUS_STOPPED
        return False

    def _say(self, word: bytes) -> None:
        with suppress(OSError):
            self._channel.send(word)


def main(server_pid: int, signals: int, home: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends when the server has.
    try:
        watch = _Watch(psutil.Process(server_pid), socket.socket(fileno=0), signals)
    except psutil.NoSuchProcess:
        report(_KILLED)
    else:
        if cause := watch.wait_for_fault():
            report(cause)
            watch.end_server()
    remove_home(home)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
