"""Carries the list of live replicas from Ray's router to ours.

Ray copies the request router's module, so what the two share has to live in another one.
"""

from collections.abc import Callable

listeners: list[Callable[[frozenset[str]], None]] = []


def announce(replica_ids: frozenset[str]) -> None:
    for listener in listeners:
        listener(replica_ids)
