"""Machines made of Linux namespaces, joined only to each other. Needs root."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.resources import ROOT, unavailable

UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
CLONE_NEWNET = 0x40000000


def require_namespaces():
    if os.geteuid() or not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        unavailable("network namespaces need root, iproute2 and util-linux")
    if subprocess.run([*UNSHARE, "true"]).returncode:
        unavailable("this container may not make namespaces")


class Node:
    """Has its own network, name, mounts and processes, all of which end with its first process."""

    def __init__(self, name, address):
        self.name, self.address = name, address
        # It ends with its input, so even a pytest that is killed leaves nothing behind.
        self._holder = subprocess.Popen(
            [*UNSHARE, "sh", "-c", "echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._holder.stdout.readline()
        [self._first] = psutil.Process(self._holder.pid).children()
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")

    def command(self, *words):
        spaces = ["--net", "--uts", "--pid", "--mount"]
        return ["nsenter", f"--target={self._first.pid}", *spaces, f"--wd={ROOT}", *map(str, words)]

    def run(self, *words, env=None):
        subprocess.run(self.command(*words), env=os.environ | (env or {}), check=True, timeout=120)

    def connect(self, other):
        self.run("ip", "link", "add", "link0", "type", "veth", "peer", "name", "link1")
        with self.network():  # From inside, the other node's process would have no id.
            subprocess.run(
                ["ip", "link", "set", "link1", "netns", str(other._first.pid)], check=True
            )
        other.run("ip", "link", "set", "link1", "name", "link0")
        for node in self, other:
            node.run("ip", "address", "add", f"{node.address}/30", "dev", "link0")
            node.run("ip", "link", "set", "link0", "up")

    def unplug(self):
        self.run("ip", "link", "set", "link0", "down")

    @contextmanager
    def network(self):
        """Put this thread, and the threads that it starts, on the node's network."""
        with (
            Path("/proc/thread-self/ns/net").open() as ours,
            Path(f"/proc/{self._first.pid}/ns/net").open() as theirs,
        ):
            _enter(theirs)
            try:
                yield
            finally:
                _enter(ours)

    def close(self):
        """Have the kernel kill every process of the node."""
        if self._holder.poll() is None:
            self._holder.communicate(timeout=60)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
