"""A set of chunk keys that may hold millions, and still has no slow operation under a lock.

It is split by the keys' first bits. So growing rehashes one small shard, and a snapshot shares the
shards instead of copying them.
"""

from collections.abc import Callable, Iterator, MutableSet, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from cache.hashing import BlockHash

_NUM_SHARDS = 4096


class KeySet(MutableSet[BlockHash]):
    def __init__(self) -> None:
        self._shards: dict[int, set[BlockHash]] = {}
        self._unshared: set[int] = set()  # the shards that no snapshot refers to

    def __contains__(self, key: object) -> bool:
        return isinstance(key, bytes) and key in self._shards.get(_shard(key), ())

    def __iter__(self) -> Iterator[BlockHash]:
        return chain.from_iterable(self._shards.values())

    def __len__(self) -> int:
        return sum(map(len, self._shards.values()))

    def add(self, key: BlockHash) -> None:
        self._writable(_shard(key)).add(key)

    def discard(self, key: BlockHash) -> None:
        if key in self:
            self._writable(_shard(key)).discard(key)

    def between(self, after: BlockHash, last: BlockHash | None) -> list[BlockHash]:
        """Return the keys above `after`, up to `last` if that is given. This needs no lock."""
        numbers = range(_shard(after), _NUM_SHARDS if last is None else _shard(last) + 1)
        shards = [list(self._shards[number]) for number in numbers if number in self._shards]
        return [key for key in chain(*shards) if key > after and (last is None or key <= last)]

    def snapshot(self) -> Sequence[BlockHash]:
        """Return the present keys. They are gathered only when they are read."""
        self._unshared = set()
        return _Snapshot(list(self._shards.values()))

    def _writable(self, number: int) -> set[BlockHash]:
        if number not in self._unshared:
            self._unshared.add(number)
            self._shards[number] = set(self._shards.get(number, ()))
        return self._shards[number]

    @classmethod
    def _from_iterable(cls, keys: Any) -> set[Any]:
        return set(keys)  # the type of `a - b`


class _Snapshot(Sequence[BlockHash]):
    def __init__(self, shards: list[set[BlockHash]]) -> None:
        self._shards = shards

    @cached_property
    def _keys(self) -> list[BlockHash]:
        return list(chain.from_iterable(self._shards))

    def __getitem__(self, position: Any) -> Any:
        return self._keys[position]

    def __iter__(self) -> Iterator[BlockHash]:
        return iter(self._keys)

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return list, (self._keys,)  # It reaches the ingress as a plain list.


def _shard(key: bytes) -> int:
    return int.from_bytes(key[:2]) >> 4
