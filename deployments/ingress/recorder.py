"""Records traffic for `warmslot simulate`: times, lengths and keyed hashes, never text."""

import hashlib
import json
import logging
import os
import queue
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from cache.hashing import BlockHash, BlockHasher
from deployments.protocol import Delta, Engine, OverloadedError, Request

logger = logging.getLogger("warmslot.recorder")


@dataclass(frozen=True, slots=True)
class _Ended:
    arrival: float  # on the wall clock, which ingresses share
    num_tokens: int
    hashes: Sequence[BlockHash]
    salt: str
    tail: list[int]  # the prompt after its last whole block
    output: list[int]
    seconds: float
    calls_tool: bool


class Recorder:
    """An engine that passes requests on, and has a thread write a row for each as it ends."""

    def __init__(
        self, engine: Engine, path: Path, hasher: BlockHasher, key: bytes, backlog: int = 1024
    ) -> None:
        self._engine = engine
        self._path = path
        self._hasher = hasher
        self._key = key
        self._queue: queue.Queue[_Ended | None] = queue.Queue(backlog)
        self._has_dropped = False
        self._writer = threading.Thread(target=self._write_all, name="recorder", daemon=True)
        self._writer.start()

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        arrival = time.time()
        output: list[int] = []
        is_recorded = request.follows is None
        try:
            async with aclosing(self._engine.generate(request)) as deltas:
                async for delta in deltas:
                    output += delta.tokens
                    yield delta
        except OverloadedError:
            is_recorded = False  # Its retry will be.
            raise
        finally:
            if is_recorded:
                prompt, hashes = request.prompt, request.hashes
                tail = list(prompt[len(hashes) * self._hasher.block_size :])
                end = output, time.time() - arrival, request.calls_tool(output)
                self._enqueue(_Ended(arrival, len(prompt), hashes, request.salt, tail, *end))

    def close(self, seconds: float = 2) -> None:
        """Give the rows that wait a moment to be written."""
        with suppress(queue.Full):
            self._queue.put(None, timeout=seconds)
            self._writer.join(seconds)

    def _enqueue(self, ended: _Ended) -> None:
        try:
            self._queue.put_nowait(ended)
        except queue.Full:
            if not self._has_dropped:
                logger.warning("record_trace: %s is too slow, and will lack rows", self._path)
            self._has_dropped = True

    def _write_all(self) -> None:
        rows = iter(self._queue.get, None)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileIO(self._path, "x", opener=_open_privately) as file:
                for ended in rows:
                    _append_whole(file, self._line(ended))
        except OSError as error:
            logger.warning("record_trace: recording to %s stops: %s", self._path, error.strerror)
        for _ in rows:  # Or the queue would fill, and keep what it holds.
            pass

    def _line(self, ended: _Ended) -> bytes:
        parent = ended.hashes[-1] if ended.hashes else self._hasher.root(ended.salt)
        answer = self._hasher.chain(parent, ended.tail + ended.output[:-1])  # The last has no KV.
        row = {
            "timestamp": round(ended.arrival * 1000),
            "input_length": ended.num_tokens,
            "output_length": len(ended.output),
            "duration": max(0, round(ended.seconds * 1000)),
            "calls_tool": ended.calls_tool,
            "block_size": self._hasher.block_size,
            "hash_ids": self._ids(ended.hashes),
            "answer_ids": self._ids(answer),
        }
        return json.dumps(row, separators=(",", ":")).encode() + b"\n"

    def _ids(self, hashes: Sequence[BlockHash]) -> list[int]:
        """Anyone can compute a block's hash from a guess at its text, but not this."""
        digests = (hashlib.blake2b(block, key=self._key, digest_size=8) for block in hashes)
        return [int.from_bytes(digest.digest()) >> 1 for digest in digests]  # It fits an int64.


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _append_whole(file: FileIO, line: bytes) -> None:
    """Leave no half of a row on a full disk, since that would make the file unreadable."""
    start, written = file.tell(), 0
    try:
        while written < len(line):
            written += file.write(line[written:])
    except OSError:
        file.truncate(start)
        raise
