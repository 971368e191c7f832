"""Carries the list of live replicas from Ray's router, on its thread, to ours.

Ray copies the request router's module, so what the two share has to live in another one.
"""

import threading
from collections.abc import Callable

_lock = threading.Lock()
_listeners: list[Callable[[frozenset[str]], object]] = []
_members: set[str] = set()


def announce(replica_ids: frozenset[str]) -> None:
    with _lock:
        _members.clear()
        _members.update(replica_ids)
        for listener in _listeners:
            listener(replica_ids)


def follow(listener: Callable[[frozenset[str]], object]) -> None:
    """Call `listener` with the replicas now, and whenever they change."""
    with _lock:
        _listeners.append(listener)
        listener(frozenset(_members))
