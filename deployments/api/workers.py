"""Threads for work that grows with a client's input. Large work never waits with small work."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from typing import TypeVar

from deployments.api.admission import Ticket, checkpoint, current_ticket

T = TypeVar("T")

_SIZES = (32 * 2**10, 2**20)  # in bytes of input: the most that is small, and that is medium

_may_compile: ContextVar[bool] = ContextVar("may_compile", default=True)


class _MustCompileError(Exception):
    def __init__(self, compile_it: Callable[[], object]) -> None:
        self.compile_it = compile_it


def before_compiling(compile_it: Callable[[], object]) -> None:
    """Call before compiling a grammar, which can be slow however small its schema is.

    On any thread but those for grammars, this ends the work. `compile_it` then runs on one of
    those and must cache its result, and the work starts again.
    """
    checkpoint()
    if not _may_compile.get():
        raise _MustCompileError(compile_it)


class Workers:
    """The queues are bounded by the budget, since every request in them holds a part of it."""

    def __init__(self, num_cores: int = 1) -> None:
        # Few threads on a small machine, or they would crowd out the event loop and the engines.
        some, few = min(4, max(1, num_cores // 4)), min(2, max(1, num_cores // 8))
        threads = {"small": 2, "medium": some, "large": few}
        self._by_size = [ThreadPoolExecutor(n, f"{name}-work") for name, n in threads.items()]
        self._grammars = ThreadPoolExecutor(few, "grammar-work")

    async def run(self, ticket: Ticket, size: int, work: Callable[[], T]) -> T:
        """If this is cancelled, the work never starts, or stops at its next checkpoint."""
        while True:
            try:
                return await self._run_on(self._by_size[bisect_left(_SIZES, size)], ticket, work)
            except _MustCompileError as pause:
                compile_it = pause.compile_it
            await self._run_on(self._grammars, ticket, compile_it)

    def _run_on(
        self, pool: ThreadPoolExecutor, ticket: Ticket, work: Callable[[], T]
    ) -> asyncio.Future[T]:
        context = Context()
        context.run(current_ticket.set, ticket)
        context.run(_may_compile.set, pool is self._grammars)
        return asyncio.wrap_future(pool.submit(context.run, work))
