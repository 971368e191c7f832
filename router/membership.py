"""Carries the list of live replicas from Ray's router, on its thread, to ours.

Ray copies the request router's module, so what the two share has to live in another one.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any

Actors = Mapping[str, Any]  # the handle of each replica's Ray actor, by the replica's id

_lock = threading.Lock()
_listeners: list[Callable[[Actors], object]] = []
_members: dict[str, Any] = {}


def announce(actors: Actors) -> None:
    with _lock:
        _members.clear()
        _members.update(actors)
        for listener in _listeners:
            listener(actors)


def follow(listener: Callable[[Actors], object]) -> None:
    """Call `listener` with the replicas now, and whenever they change."""
    with _lock:
        _listeners.append(listener)
        listener(dict(_members))
