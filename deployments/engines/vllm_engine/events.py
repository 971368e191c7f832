"""Turns vLLM's KV events into ours, under our hashes."""

import logging
import threading
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq

from cache.events import Cleared, Event, Removed, Stored
from cache.hashing import BlockHash
from deployments.engines.state import ReplicaState

logger = logging.getLogger(__name__)

_REPLAY_TIMEOUT_MS = 2000


@dataclass(slots=True)
class _Block:
    ours: list[BlockHash]  # several, if vLLM has chosen a larger block
    num_copies: int = 1  # vLLM keeps a block that was computed twice, twice


class Translator:
    """Call with the state's lock held."""

    def __init__(self, state: ReplicaState, group: int) -> None:
        """Follow one of vLLM's groups of layers."""
        self._group = group
        self.held: set[BlockHash] = set()
        self.num_clears = 0
        self._awaits_clear = False
        self._blocks: dict[object, _Block] = {}
        self._hasher, self._log = state.hasher, state.log
        state.log.sources.append(self._snapshot)

    def apply(self, events: list[dict[str, Any]]) -> None:
        removed: list[BlockHash] = []  # vLLM sends an event for each, which would flood the log.
        for event in events:
            kind = event["type"]
            if kind != "AllBlocksCleared" and (self._awaits_clear or not self._follows(event)):
                continue
            if kind == "BlockRemoved":
                removed += self._remove(event["block_hashes"])
                continue
            removed = self._report(removed)
            if kind == "BlockStored":
                self._store(event)
            elif kind == "AllBlocksCleared":
                self.num_clears += 1
                self.clear()
        self._report(removed)

    def clear(self, ahead_of_event: bool = False) -> None:
        """An idle engine reports a reset only with its next step, so we may know of it first."""
        self._blocks, self.held, self._awaits_clear = {}, set(), ahead_of_event
        self._log.emit(Cleared("device"))

    def _follows(self, event: dict[str, Any]) -> bool:
        return event.get("medium") == "GPU" and (event.get("group_idx") or 0) == self._group

    def _store(self, event: dict[str, Any]) -> None:
        theirs, size = event["block_hashes"], event["block_size"]
        parent = self._parent(event)
        width, remainder = divmod(size, self._hasher.block_size)
        if parent is None or remainder or len(event["token_ids"]) != len(theirs) * size:
            return  # Without every token before a block, we cannot name it.
        chain, stored = self._hasher.chain(parent, event["token_ids"]), []
        for number, their_hash in enumerate(theirs):
            if block := self._blocks.get(their_hash):
                block.num_copies += 1
            else:
                self._blocks[their_hash] = block = _Block(chain[number * width :][:width])
                stored += block.ours
        if stored:
            self.held.update(stored)
            self._log.emit(Stored("device", stored))

    def _parent(self, event: dict[str, Any]) -> BlockHash | None:
        if event.get("parent_block_hash") is not None:
            block = self._blocks.get(event["parent_block_hash"])
            return block.ours[-1] if block else None
        [salt] = (event.get("extra_keys") or [None])[0] or [""]  # We send no other kind of key.
        return self._hasher.root(salt)

    def _remove(self, theirs: list[object]) -> list[BlockHash]:
        removed = []
        for their_hash in theirs:
            if block := self._blocks.get(their_hash):
                block.num_copies -= 1
                if not block.num_copies:
                    removed += self._blocks.pop(their_hash).ours
        return removed

    def _report(self, removed: list[BlockHash]) -> list[BlockHash]:
        if removed:
            self.held.difference_update(removed)
            self._log.emit(Removed("device", removed))
        return []

    def _snapshot(self) -> list[Event]:
        return [Stored("device", list(self.held))]


class EventSubscriber:
    """Reads vLLM's publisher on its own thread, and asks for a replay of whatever it has missed."""

    def __init__(
        self, translator: Translator, lock: threading.RLock, endpoint: str, replay_endpoint: str
    ) -> None:
        self.translator, self._lock = translator, lock
        self._endpoint, self._replay_endpoint = endpoint, replay_endpoint
        self._next = 0
        self._context = zmq.Context()
        self._context.linger = 0
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._listen, name="vllm-events", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self._closed.set()
        self.thread.join()
        self._context.term()

    def _listen(self) -> None:
        with self._context.socket(zmq.SUB) as events:
            events.subscribe(b"")
            events.connect(self._endpoint)
            while not self._closed.is_set():
                if events.poll(200):
                    _, seq, payload = events.recv_multipart()
                    if _number(seq) > self._next:
                        self._replay()
                    self._apply(_number(seq), payload)

    def _replay(self) -> None:
        with self._context.socket(zmq.DEALER) as replay:
            replay.connect(self._replay_endpoint)
            replay.send_multipart([b"", self._next.to_bytes(8, "big")])
            while replay.poll(_REPLAY_TIMEOUT_MS):
                *_, seq, payload = replay.recv_multipart()
                if _number(seq) < 0:
                    return
                self._apply(_number(seq), payload)

    def _apply(self, seq: int, payload: bytes) -> None:
        if seq < self._next:
            return
        events = msgspec.msgpack.decode(payload)[1]
        with self._lock:
            if seq > self._next:
                logger.warning("Some of vLLM's KV events are lost: the index starts afresh")
                self.translator.clear()
            self.translator.apply(events)
        self._next = seq + 1


def _number(seq: bytes) -> int:
    return int.from_bytes(seq, "big", signed=True)
