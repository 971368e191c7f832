import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from benchmarks.server import wait_until
from deployments.startup.ray_home import is_alive
from tests.resources import ROOT


class FakeServer:
    def __init__(self, code, folder):
        self._folder = folder
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.deployments.startup.fake_server", code],
            cwd=ROOT,
            env=os.environ | {"TMPDIR": str(folder)},
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )
        assert self.process.stdout.readline() == "started\n"
        self.children = psutil.Process(self.process.pid).children(recursive=True)
        [self.watchdog] = [p for p in self.children if "watchdog_process" in str(p.cmdline())]
        print(file=self.process.stdin, flush=True)

    def child(self, name):
        return next(process for process in self.children if process.name() == name)

    def wait_for_hang(self):
        assert self.process.stdout.readline() == "hanging\n"
        return self

    def outcome(self):
        """Return the exit status and the standard error, once nothing is left of the server."""
        status = self.process.wait(60)
        wait_until(lambda: not any(map(is_alive, self.children)))
        assert not list(self._folder.glob("warmslot-*"))
        return status, self.process.stderr.read()


@pytest.fixture
def fake_server(tmp_path):
    servers = []

    def start(code):
        servers.append(FakeServer(code, tmp_path))
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        for process in server.children:
            with suppress(psutil.NoSuchProcess):
                process.kill()
