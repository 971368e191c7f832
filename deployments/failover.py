"""Carries a request on at another replica, from the last token sent."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from deployments.engine.interface import (
    Delta,
    EngineError,
    GoneError,
    OverloadedError,
    Request,
    UnavailableError,
)

_WAIT_SECONDS = 120  # for a replica to be restarted, if there is no other


class ReplicaError(Exception):
    """One replica did not serve a request, and another might."""

    def __init__(self, replica_id: str, cause: UnavailableError | OverloadedError) -> None:
        self.replica_id, self.cause = replica_id, cause


class Replicas(Protocol):
    def attempt(self, request: Request, avoid: frozenset[str]) -> AsyncGenerator[Delta, None]:
        """Run on one replica, or raise `ReplicaError`, or an `EngineError` that is final."""
        ...

    async def wait_for_replica(self, avoid: frozenset[str], seconds: float) -> None: ...


class Failover:
    def __init__(self, replicas: Replicas, on_failover: Callable[[], None]) -> None:
        self._replicas, self._on_failover = replicas, on_failover

    async def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        output: list[int] = []
        avoid: frozenset[str] = frozenset()
        has_failed_over = False
        while True:
            try:
                async with aclosing(self._replicas.attempt(request, avoid)) as deltas:
                    async for delta in deltas:
                        if request.output:
                            delta.start = None  # The client has had one, and its usage stands.
                        output += delta.tokens
                        yield delta
                        if delta.finish_reason:
                            return
                raise EngineError("The replica ended the answer without finishing it.")
            except ReplicaError as error:
                avoid |= {error.replica_id}
                if isinstance(error.cause, OverloadedError):
                    continue
                if not isinstance(error.cause, GoneError):  # Else it never ran there.
                    if has_failed_over:  # The request may be what kills them.
                        raise UnavailableError("Two replicas failed under this request.") from None
                    has_failed_over = True
                    self._on_failover()
            if output:
                request = replace(request, output=tuple(output), prompt_logprobs=False)
            await self._replicas.wait_for_replica(avoid, _WAIT_SECONDS)
