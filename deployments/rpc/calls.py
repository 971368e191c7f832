"""Calls to one named replica, over Serve's gRPC transport."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from grpc import RpcError
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.protocol import EngineError, SilentError, UnavailableError

FAILURES = (RayError, RayServeException, RpcError, TimeoutError)


@dataclass(slots=True)
class _Stream:
    replica_id: str
    response: Any
    last_heard: float


class PinnedCalls:
    """Raises `EngineError` for any failure, and `UnavailableError` if the replica was not there."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle.options(_by_reference=False)
        self._methods: dict[str, DeploymentHandle[Any]] = {}
        self._streams: dict[int, _Stream] = {}

    async def call(self, replica_id: str, method: str, *args: object, timeout: float = 5) -> Any:
        response = self._start(replica_id, method, args, stream=False)
        try:
            async with asyncio.timeout(timeout):
                return await response
        except FAILURES as error:
            response.cancel()
            raise translate(error, replica_id) from None
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def stream(
        self, replica_id: str, method: str, *args: object
    ) -> AsyncGenerator[Any, None]:
        response = self._start(replica_id, method, args, stream=True)
        self._streams[id(response)] = stream = _Stream(replica_id, response, time.monotonic())
        try:
            async for item in response:
                stream.last_heard = time.monotonic()
                yield item
        except FAILURES as error:
            raise translate(error, replica_id) from None
        finally:
            del self._streams[id(response)]
            response.cancel()

    async def wake(self) -> None:
        """Wait until any replica answers. If none runs, Serve sees this wait and starts one."""
        response: Any = Context().run(self._handle.options(method_name="wake").remote)
        try:
            with suppress(*FAILURES):
                await response
        finally:
            response.cancel()

    def cut_silent(self, replica_id: str, seconds: float) -> bool:
        """Fail a replica's streams if all have been silent so long, and say whether it has any."""
        streams = [stream for stream in self._streams.values() if stream.replica_id == replica_id]
        # Most streams are silent while the relay carries their tokens, so one that talks is enough.
        if all(time.monotonic() - stream.last_heard > seconds for stream in streams):
            for stream in streams:
                stream.response.cancel()
        return bool(streams)

    def _start(self, replica_id: str, method: str, args: tuple[object, ...], stream: bool) -> Any:
        if method not in self._methods:
            self._methods[method] = self._handle.options(method_name=method, stream=stream)
        # Calls made for one HTTP request share an id in its context, which hangs a custom router.
        return Context().run(self._methods[method].remote, *args, replica_id=replica_id)


def translate(error: Exception, replica_id: str) -> EngineError:
    if isinstance(error, TimeoutError):
        return SilentError(f"replica {replica_id} did not answer in time")
    if not isinstance(error, RayTaskError):
        return UnavailableError(f"replica {replica_id} is out of reach ({type(error).__name__})")
    if isinstance(error.cause, EngineError):
        return error.cause
    return EngineError(f"replica {replica_id} failed with {type(error.cause).__name__}")
