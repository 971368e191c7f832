"""The Ray Serve `RequestRouter`: sends each call to the replica that its caller names."""

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from router import membership


class PinnedRouter(RequestRouter):
    """Reads the target from the keyword argument `replica_id`."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # Or Ray retries without a pause.
        target = pending_request.kwargs.get("replica_id")
        pinned = [r for r in candidate_replicas if r.replica_id.unique_id == target]
        # Raising here would hang the call. If the target is gone, any other replica refuses it.
        return [pinned or candidate_replicas]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._announce()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._announce()

    def _announce(self) -> None:
        replicas = self.curr_replicas.items()
        actors = {name.unique_id: replica._actor_handle for name, replica in replicas}
        membership.announce(self._deployment_id.name, actors)
