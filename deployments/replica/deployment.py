"""The Serve replica: its start and its end, and the calls that reach it through Ray."""

import asyncio

import ray
from ray import serve

from cache.chunks import Chunk
from cache.slots import Slot
from deployments.config import Settings
from deployments.engines.loading import load_model
from deployments.protocol import GoneError
from deployments.replica.core import ReplicaCore
from deployments.replica.kv_exchange import Handover, Puller
from deployments.replica.service import ReplicaService
from deployments.rpc.calls import PinnedCalls
from deployments.rpc.wire import Address
from deployments.startup.machine import freeze_heap
from deployments.startup.model_files import fetch_model
from router import membership


class Replica:
    """Every call names the replica that it is meant for, and any other refuses it."""

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        self._id = context.replica_id.unique_id
        # The machine is shared among as many replicas as Serve may start, whoever set that number.
        config = context._deployment_config
        scaling = config.autoscaling_config
        most = scaling.max_replicas if scaling else config.num_replicas
        settings = settings.model_copy(update={"max_replicas": most})
        model = load_model(settings, fetch_model(settings, weights=True))
        self._fingerprint = model.chunk_spec.fingerprint
        peers = PinnedCalls(
            serve.get_deployment_handle(context.deployment, context.app_name, _check_exists=False)
        )
        self._core = ReplicaCore(self._id, settings, model, Puller(peers, self._fingerprint))
        self._service = ReplicaService(self._id, settings, self._core)
        self._address = await self._service.listen(ray.util.get_node_ip_address())
        self._handover = handover = Handover(self._id, self._core, peers)
        loop = asyncio.get_running_loop()
        membership.follow(
            context.deployment,
            lambda actors: loop.call_soon_threadsafe(handover.set_members, frozenset(actors)),
        )
        freeze_heap()

    async def address(self, *, replica_id: str) -> Address:
        self._confirm(replica_id)
        return self._address

    async def wake(self) -> None:
        """Do nothing. A call that waits for a replica makes Serve start one."""

    async def read_chunk(
        self, fingerprint: bytes, chunk: Chunk, *, replica_id: str
    ) -> bytes | None:
        """Answer a peer's pull."""
        self._confirm(replica_id)
        return await self._core.read_chunk(chunk) if fingerprint == self._fingerprint else None

    async def adopt(
        self, fingerprint: bytes, slot: Slot, points: list[int], seconds: float, *, replica_id: str
    ) -> list[Chunk]:
        """Take over a conversation from a peer that leaves, and return the chunks to send."""
        self._confirm(replica_id)
        return self._core.adopt(slot, points, seconds) if fingerprint == self._fingerprint else []

    async def write_chunk(self, chunk: Chunk, data: bytes, *, replica_id: str) -> None:
        self._confirm(replica_id)
        await self._core.write_chunk(chunk, data)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"requests": self._service.count_requests()}

    async def check_health(self) -> None:
        await self._core.engine.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_handover"):  # Serve also calls this after a failed start.
            await self._service.drain()
            await self._handover.finish()
            self._core.close()

    def _confirm(self, replica_id: str) -> None:
        if replica_id != self._id:
            raise GoneError(f"replica {replica_id} is gone")
