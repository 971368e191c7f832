"""Carries the lists of live replicas from Ray's routers, on their thread, to ours.

Ray copies the request router's module, so what the two share has to live in another one.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

Actors = Mapping[str, Any]  # the handle of each replica's Ray actor, by the replica's id

_lock = threading.Lock()
# Both are by the name of the deployment. Each model has its own.
_listeners: defaultdict[str, list[Callable[[Actors], object]]] = defaultdict(list)
_members: dict[str, Actors] = {}


def announce(deployment: str, actors: Actors) -> None:
    with _lock:
        _members[deployment] = actors
        for listener in _listeners[deployment]:
            listener(actors)


def follow(deployment: str, listener: Callable[[Actors], object]) -> None:
    """Call `listener` with a deployment's replicas now, and whenever they change."""
    with _lock:
        _listeners[deployment].append(listener)
        listener(_members.get(deployment, {}))
