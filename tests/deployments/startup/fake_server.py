"""A server with a real watchdog, and shell scripts for Ray. It runs the code in its argument."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from deployments.startup.ray_home import ray_home, variables_for
from deployments.startup.watchdog import Watchdog


def start(name, home):
    """Start a process of this name. It has a child, which outlives it."""
    script = Path(tempfile.gettempdir(), name)
    script.write_text("#!/bin/sh\nsleep 600 &\necho\nwait\n")
    script.chmod(0o700)
    process = subprocess.Popen(script, env=os.environ | variables_for(home), stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def hang():
    print("hanging", flush=True)
    time.sleep(600)


def hang_in_c():
    """Hold the interpreter's lock through any signal, so that no Python runs on any thread."""
    ctypes.PyDLL(None).system(b"echo hanging; exec sleep 600")


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    with ray_home() as home:
        watchdog = Watchdog(home, probe_period_s=0.01)
        gcs, raylet = start("gcs_server", home), start("raylet", home)
        os.environ.update(variables_for(home))
        print("started", flush=True)
        sys.stdin.readline()
        exec(sys.argv[1])
        watchdog.release()
