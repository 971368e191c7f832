"""The temporary home of one private Ray. It holds Ray's token, and marks Ray's processes."""

import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_PREFIX = "warmslot-home-"
_TOKEN = "auth_token"
_MARK = "RAY_AUTH_TOKEN_PATH"  # Every process of this Ray inherits it, orphans included.
_KILL_SECONDS = 10  # A process that waits for a dead disk cannot be killed.


@contextmanager
def ray_home() -> Iterator[Path]:
    """Make a home, which is locked for as long as this process lives."""
    _remove_abandoned()
    home = Path(tempfile.mkdtemp(prefix=_PREFIX))
    with _locked(home, fcntl.LOCK_SH):
        try:
            (home / _TOKEN).touch(0o600)
            (home / _TOKEN).write_text(secrets.token_hex(32))
            # Ray probes cloud metadata addresses unless it finds this file in its home.
            (home / "ray_bootstrap_config.yaml").write_text("{}")
            yield home
        finally:
            remove_home(home)


def variables_for(home: Path) -> dict[str, str]:
    """Return the environment that gives a process the home's token, and ties it to the home."""
    # Without SPT_NOENV, a process that sets its title overwrites the environment that we can see.
    return {_MARK: str(home / _TOKEN), "SPT_NOENV": "1"}


def remove_home(home: Path) -> None:
    """Kill the processes that are tied to a home, and delete it."""
    deadline = time.monotonic() + _KILL_SECONDS
    killed: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        killed |= set(_tied_to(home))  # Look again each time: one may just have started another.
        if not (alive := list(filter(is_alive, killed))):
            break
        for process in alive:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(home, ignore_errors=True)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _tied_to(home: Path) -> Iterator[psutil.Process]:
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            is_ours = process.uids().real == os.getuid()
            if is_ours and process.environ().get(_MARK) == str(home / _TOKEN):
                yield process


def _remove_abandoned() -> None:
    for home in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # Its server still runs, or it is not ours.
            if home.lstat().st_uid == os.getuid():
                with _locked(home, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    if (home / _TOKEN).exists():  # Otherwise its server is about to lock it.
                        remove_home(home)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
