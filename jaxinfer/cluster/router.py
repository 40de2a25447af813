"""Ray Serve's choice of a replica for each request."""

import hashlib
import time

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from jaxinfer.cluster.affinity import Affinity

_PATIENCE_S = 3  # for the replica that has a request's prefix, before any other will do


class ConversationRouter(RequestRouter):  # type: ignore[misc]
    """Sends a stored response's id to the replica that made it, and a conversation to one replica by its hash.

    The hash is rendezvous hashing, so only the conversations of a replica that comes or goes are moved.
    """

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns the replicas in ranks. Ray takes the least busy replica of the first rank that has room."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        affinity: Affinity = pending_request.kwargs["affinity"]
        for replica in candidate_replicas:
            if (affinity.stored_id or "").startswith(replica.replica_id.unique_id):
                return [[replica]]
        if affinity.conversation is None or time.time() > pending_request.created_at + _PATIENCE_S:
            return [candidate_replicas]

        def weight(replica: RunningReplica) -> bytes:
            return hashlib.sha256(f"{affinity.conversation!r} {replica.replica_id.unique_id}".encode()).digest()

        return [[max(candidate_replicas, key=weight)]]
