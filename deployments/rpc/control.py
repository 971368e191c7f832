"""Calls that must get through however busy generation is: polls, metrics and the operator's.

They go straight to a replica's Ray actor, past Serve's handle. So they wait in no queue behind
requests, and Serve's autoscaler does not take them for load.
"""

import asyncio
import pickle
import uuid
from typing import Any

import ray
from ray.serve._private.common import RequestMetadata
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from deployments.rpc.calls import FAILURES, translate


class ReplicaControl:
    def __init__(self, replica_id: str, actor: Any) -> None:
        self._id, self._actor = replica_id, actor

    async def call(self, method: str, *args: object, timeout: float = 5) -> Any:
        """Raise `EngineError` for any failure, and `SilentError` if there is no answer in time."""
        name = uuid.uuid4().hex
        metadata = pickle.dumps(RequestMetadata(name, name, call_method=method))
        try:
            async with asyncio.timeout(timeout):
                return await self._actor.handle_request.remote(metadata, *args, replica_id=self._id)
        except FAILURES as error:
            raise translate(error, self._id) from None

    def kill(self) -> None:
        ray.kill(self._actor)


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
