"""A table that keeps what was used last, within a number of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lru(Generic[Value]):
    """Safe to share between threads."""

    def __init__(self, max_bytes: int, size: Callable[[Value], int]) -> None:
        self.max_bytes, self.num_bytes, self._size = max_bytes, 0, size
        self._values: OrderedDict[bytes, Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: bytes, value: Value) -> None:
        if self._size(value) > self.max_bytes:  # It would push out all others, and then itself.
            return
        with self._lock:
            if key in self._values:
                self.num_bytes -= self._size(self._values.pop(key))
            self._values[key] = value
            self.num_bytes += self._size(value)
            while self.num_bytes > self.max_bytes:
                self.num_bytes -= self._size(self._values.popitem(last=False)[1])
