"""Calls through Serve: a replica's to its peers, and an ingress's about the replicas' number."""

import asyncio
from contextlib import suppress
from contextvars import Context
from typing import Any

from grpc import RpcError
from ray.exceptions import RayError, RayTaskError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from deployments.protocol import EngineError, SilentError, UnavailableError

FAILURES = (RayError, RayServeException, RpcError, TimeoutError)


class PinnedCalls:
    """Raises `EngineError` for any failure, and `UnavailableError` if the replica was not there."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle.options(_by_reference=False)
        self._methods: dict[str, DeploymentHandle[Any]] = {}

    async def call(self, replica_id: str, method: str, *args: object, timeout: float = 5) -> Any:
        if method not in self._methods:
            self._methods[method] = self._handle.options(method_name=method)
        # Calls made for one HTTP request share an id in its context, which hangs a custom router.
        response: Any = Context().run(self._methods[method].remote, *args, replica_id=replica_id)
        try:
            async with asyncio.timeout(timeout):
                return await response
        except FAILURES as error:
            response.cancel()
            raise translate(error, replica_id) from None
        except asyncio.CancelledError:
            response.cancel()
            raise

    async def wake(self) -> None:
        """Wait until any replica answers. If none runs, Serve sees this wait and starts one."""
        response: Any = Context().run(self._handle.options(method_name="wake").remote)
        try:
            with suppress(*FAILURES):
                await response
        finally:
            response.cancel()


async def count_wanted(replicas: DeploymentHandle[Any]) -> int | None:
    """Return the fewest replicas that Serve keeps, which a Serve file may have overridden."""
    client: Any = await asyncio.to_thread(_get_global_client)
    try:
        async with asyncio.timeout(10):
            config = await client._controller.get_deployment_config.remote(replicas.deployment_id)
    except FAILURES:
        return None
    if config is None:
        return None
    scaling = config.autoscaling_config
    return int(scaling.min_replicas if scaling else config.num_replicas)


def translate(error: Exception, replica_id: str) -> EngineError:
    if isinstance(error, TimeoutError):
        return SilentError(f"replica {replica_id} did not answer in time")
    if not isinstance(error, RayTaskError):
        return UnavailableError(f"replica {replica_id} is out of reach ({type(error).__name__})")
    if isinstance(error.cause, EngineError):
        return error.cause
    return EngineError(f"replica {replica_id} failed with {type(error.cause).__name__}")
