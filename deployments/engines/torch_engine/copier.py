"""Carries out the scheduler's transfers, on threads apart from the step loop."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from cache.chunks import Chunk
from cache.tiers.copying import Loaders, restore_chunks, save_chunk
from cache.tiers.store import ChunkStore
from deployments.engines.scheduling.scheduler import Scheduler
from deployments.engines.scheduling.transfers import Restoring, Save
from deployments.engines.staging import mark, pin, side_stream
from deployments.engines.torch_engine.cache_tensors import CacheTensors


class Copier:
    def __init__(
        self,
        cache: CacheTensors,
        store: ChunkStore,
        scheduler: Scheduler,
        changed: threading.Condition,
    ) -> None:
        self._cache, self._kv = cache, cache.kv["full"]
        self._store, self._scheduler, self._changed = store, scheduler, changed
        self._saver = ThreadPoolExecutor(1, "chunk-save")  # One, so that heads precede tails.
        self._loaders, self._frame_bytes = Loaders(), store.spec.num_bytes
        pin(store.arena, self._kv.device)

    def start_pending(self) -> None:
        """Call with the lock held."""
        for transfer in self._scheduler.transfers.take():
            if isinstance(transfer, Save):
                self._saver.submit(self._save, transfer, mark(self._kv.device))
            else:
                restore = partial(self._restore, transfer, mark(self._kv.device))
                self._loaders.submit(transfer.plan, restore)

    def export(self, chunk: Chunk) -> bytes | None:
        """Return a chunk straight from the device, if all of it is there."""
        if chunk.part is not None:  # Peers are told only of the checkpoints that the tiers have.
            return None
        pool = self._scheduler.pool
        with self._changed:
            blocks = pool.match(chunk.hashes)
            if len(blocks) < len(chunk.hashes):
                return None
            pool.acquire(blocks)
        try:
            with side_stream(self._kv.device, mark(self._kv.device)):
                return self._kv.read_blocks(blocks).cpu().view(torch.uint8).numpy().tobytes()
        finally:
            with self._changed:
                pool.release(blocks)
                self._changed.notify()

    def flush(self) -> None:
        """Wait for the saves that have begun."""
        self._saver.submit(lambda: None).result()

    def close(self) -> None:
        self._saver.shutdown()
        self._loaders.close()

    def _save(self, save: Save, ready: "torch.cuda.Event | None") -> None:
        try:
            save_chunk(self._store, save.chunk, save.until, partial(self._out, save, ready))
        finally:
            with self._changed:
                self._scheduler.transfers.end_save(save)
                self._changed.notify()

    def _restore(
        self, restoring: Restoring, ready: "torch.cuda.Event | None", deadline: float
    ) -> None:
        def copy_in(frame: memoryview, chunk: Chunk, wanted: range) -> None:
            if chunk.part is not None:
                with side_stream(self._kv.device, ready):
                    self._cache.write_part(restoring.pages, chunk.part, frame[: self._frame_bytes])
                return
            data = self._kv.view_bytes(frame, len(chunk.hashes))
            data = data[:, wanted.start - chunk.start : wanted.stop - chunk.start]
            with side_stream(self._kv.device, ready):
                self._kv.write_blocks(restoring.blocks[wanted.start : wanted.stop], data)

        copies = []
        try:
            copies = restore_chunks(
                self._store, restoring.plan, deadline, copy_in, lambda: restoring.is_wanted
            )
        finally:
            with self._changed:
                self._scheduler.end_restore(restoring, copies, time.monotonic())
                self.start_pending()
                self._changed.notify()

    def _out(self, save: Save, ready: "torch.cuda.Event | None", frame: memoryview) -> int:
        with side_stream(self._kv.device, ready):
            if save.chunk.part is not None:
                self._cache.read_part(save.pages, save.chunk.part, frame[: self._frame_bytes])
                return self._frame_bytes
            target = self._kv.view_bytes(frame, len(save.blocks))
            self._kv.read_blocks(save.blocks, out=target)
        return target.nbytes
