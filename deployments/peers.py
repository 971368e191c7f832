"""Pulls chunks from other replicas of this deployment."""

import asyncio

from ray import serve

from cache.chunks import Chunk
from deployments.calls import PinnedCalls
from deployments.engine.interface import EngineError


class Peers:
    def __init__(self, fingerprint: bytes) -> None:
        context = serve.get_replica_context()
        self._calls = PinnedCalls(
            serve.get_deployment_handle(context.deployment, context.app_name, _check_exists=False)
        )
        self._fingerprint = fingerprint
        self._loop = asyncio.get_running_loop()

    def pull(self, peer: str, chunk: Chunk, seconds: float) -> bytes | None:
        """Call from any thread but the event loop's."""
        call = self._calls.call(peer, "read_chunk", self._fingerprint, chunk, timeout=seconds)
        try:
            data: bytes | None = asyncio.run_coroutine_threadsafe(call, self._loop).result()
        except EngineError:
            return None
        return data
