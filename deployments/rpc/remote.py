"""One replica, as an ingress calls it. Ray says where it listens, and all else goes by the link."""

import asyncio
import logging
import pickle
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.serve._private.common import RequestMetadata

from deployments.protocol import GoneError, Request
from deployments.rpc.calls import FAILURES, translate
from deployments.rpc.link import Link
from deployments.rpc.mailbox import Mailbox
from deployments.rpc.wire import Address
from router.messages import Proposal

logger = logging.getLogger(__name__)

_UNREACHABLE = "Replica %s runs, but does not answer at %s port %d. Is a firewall between?"


class RemoteReplica:
    def __init__(self, replica_id: str, actor: Any) -> None:
        self._id, self._actor = replica_id, actor
        self._link, self._connecting = Link(replica_id), asyncio.Lock()
        self._has_warned = False

    @property
    def last_token(self) -> float:
        return self._link.last_token

    async def call(self, method: str, *args: object, timeout: float = 5) -> Any:
        """Raise `EngineError` for any failure, and `SilentError` if there is no answer in time."""
        try:
            async with asyncio.timeout(timeout):
                if not self._link.is_open:
                    await self._connect()
                return await self._link.call(method, *args)
        except (*FAILURES, OSError) as error:
            raise translate(error, self._id) from None

    @contextmanager
    def generate(self, request: Request, proposal: Proposal) -> Iterator[Mailbox]:
        """Leaving the block aborts the request."""
        if not (link := self._link).is_open:
            raise GoneError(f"replica {self._id} is gone")
        number, mailbox = link.open(request, proposal)
        try:
            yield mailbox
        finally:
            link.end(number)

    def cut_silent(self, seconds: float) -> bool:
        """Fail its streams if all have been silent so long, and say whether it has any."""
        last_heard = max(self.last_token, self._link.last_begun)
        if self._link.streams and time.monotonic() - last_heard > seconds:
            self.close()
        return bool(self._link.streams)

    def close(self) -> None:
        if self._link.is_open:
            self._link.abort()

    def kill(self) -> None:
        ray.kill(self._actor)

    async def _connect(self) -> None:
        async with self._connecting:
            if not self._link.is_open:
                link, address = Link(self._id), await self._ask_address()
                try:
                    await link.connect(address)
                finally:
                    if not (link.is_open or self._has_warned):
                        self._has_warned = True
                        logger.warning(_UNREACHABLE, self._id, address.host, address.port)
                self._link = link

    async def _ask_address(self) -> Address:
        """Ask its Ray actor. Serve's handle would wait for a replica that is gone."""
        name = uuid.uuid4().hex
        metadata = pickle.dumps(RequestMetadata(name, name, call_method="address"))
        address: Address = await self._actor.handle_request.remote(metadata, replica_id=self._id)
        return address
