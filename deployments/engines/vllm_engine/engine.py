"""The adapter around vLLM's `AsyncLLM`."""

import asyncio
import logging
import time
from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input

from cache.chunks import Chunk
from cache.hashing import BlockHash
from cache.tiers.store import ChunkStore
from deployments.engines.scheduling.order import split_queue, virtual_arrival
from deployments.engines.state import ReplicaState
from deployments.engines.vllm_engine.connector.service import TierService
from deployments.engines.vllm_engine.launch import RunningVllm
from deployments.engines.vllm_engine.messages import Ticket
from deployments.engines.vllm_engine.mirror import Mirror, Progress
from deployments.engines.vllm_engine.params import read_logprobs, sampling_params
from deployments.engines.vllm_engine.resuming import resume
from deployments.protocol import (
    Delta,
    EngineError,
    InvalidRequestError,
    PackedLogprobs,
    PrefillReport,
    Request,
    UnavailableError,
)
from router.messages import Load
from router.misses import Lookup

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1  # how long the end of an answer waits for news of what it has cached


class VllmEngine:
    """Create it on the event loop that will read its streams."""

    def __init__(
        self,
        vllm: RunningVllm,
        num_shards: int,
        state: ReplicaState,
        store: ChunkStore,
        stall_seconds: float,
    ) -> None:
        self._vllm, self._llm, self._mirror = vllm, vllm.llm, Mirror(state)
        self._state, self._store, self._stall_seconds = state, store, stall_seconds
        self.max_context, self.stats = vllm.max_context, self._mirror.stats
        limits = vllm.llm.vllm_config.scheduler_config
        self.max_running, self.max_batch_tokens = limits.max_num_seqs, limits.max_num_batched_tokens
        self._clearing = asyncio.Lock()
        vllm.mirror_host.serve(self._mirror)
        if geometry := vllm.shape.geometry:
            tiers = TierService(state, store, self._mirror.requests, geometry.num_ranks, num_shards)
            vllm.tiers_host.serve(tiers)
            if not tiers.wait_for_ranks(stall_seconds):
                logger.warning("vLLM's workers are still pinning the RAM tier")

    @property
    def num_waiting(self) -> int:
        return max(0, len(self._mirror.requests) - self._mirror.status.num_running)

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        return resume(request, self._generate) if request.output else self._generate(request)

    async def _generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        arrival, state, mirror = time.monotonic(), self._state, self._mirror
        with state.lock:
            if not mirror.requests:
                mirror.last_sign_of_life = arrival
            ticket, num_cached = self._ticket(request), self._count_on_device(request)
            wanted = range(num_cached, state.layout.last_point(len(request.prompt)))
            available = state.count_available(request.hashes, wanted)
            seconds = state.estimate_prefill(request, num_cached, arrival)
            num_left = len(request.prompt) - num_cached * state.hasher.block_size
            ticket = replace(ticket, num_urgent=num_left * request.is_urgent)
            progress = mirror.requests[request.id] = Progress(request, num_left)
        try:
            priority = int(1000 * virtual_arrival(request, arrival, seconds))
            async with self._submit(request, ticket, priority) as outputs:
                async for output in outputs:
                    delta = _read_delta(request, output)
                    if progress.prefill_left is not None:
                        delta.prefill = await _end_prefill(progress, output, available)
                    if delta.finish_reason:
                        break
                    yield delta
                else:
                    return
            await asyncio.wait([asyncio.wrap_future(progress.reported)], timeout=_REPORT_SECONDS)
        except EngineError:
            raise
        except (ValueError, VLLMClientError) as error:
            raise InvalidRequestError(f"vLLM refused the request: {error}") from None
        except Exception as error:
            kind = UnavailableError if self._llm.errored else EngineError
            raise kind(f"vLLM failed with {type(error).__name__}") from error
        finally:
            with state.lock:
                del mirror.requests[request.id]
        yield delta  # Only now, so that the load which is reported with it leaves the request out.

    @asynccontextmanager
    async def _submit(self, request: Request, ticket: Ticket, priority: int) -> AsyncIterator[Any]:
        """Give vLLM's outputs. Leaving early aborts the request."""
        prompt = tokens_input(list(request.prompt), cache_salt=request.salt or None)
        params = sampling_params(request, ticket)
        async with self._vllm.adapters.use(request.adapter) as lora:
            outputs = self._llm.generate(
                prompt, params, request.id, lora_request=lora, priority=priority
            )
            async with aclosing(outputs):
                yield outputs

    def load(self) -> Load:
        with self._state.lock:
            status, requests = self._mirror.status, list(self._mirror.requests.values())
        num_running = min(status.num_running, len(requests))
        free = max(0, self._state.num_blocks - status.cached_blocks - status.used_blocks)
        blocks = free, status.cached_blocks, status.used_blocks
        prompts = [(each.request, len(each.request.prompt), each.prefill_left) for each in requests]
        queue, deferred = split_queue(
            [
                (request, range(end - left, end))
                for request, end, left in prompts
                if left is not None
            ]
        )
        counts, context = (num_running, len(requests) - num_running), sum(p[1] for p in prompts)
        return Load(*counts, queue, *blocks, False, context, deferred, self._vllm.adapters.loaded)

    def own_metrics(self) -> list[Metric]:
        return [family for family in REGISTRY.collect() if family.name.startswith("vllm:")]

    def spill(self, chain: Sequence[BlockHash], until: float) -> None:
        pass  # vLLM copies blocks only for a request that it is running.

    async def export(self, chunk: Chunk) -> bytes | None:
        return None  # Its blocks are in another process.

    async def clear(self) -> None:
        try:
            async with self._clearing, asyncio.timeout(30):
                num_clears = self._mirror.num_clears
                while not await self._reset():
                    await asyncio.sleep(0.2)
                while self._mirror.num_clears == num_clears:  # Its report comes another way.
                    await asyncio.sleep(0.01)
        except TimeoutError:
            raise EngineError("vLLM would not reset its cache") from None

    async def check_health(self) -> None:
        if self._llm.errored:
            raise EngineError("vLLM's engine process has died")
        silence = time.monotonic() - self._mirror.last_sign_of_life
        if self._mirror.requests and silence > self._stall_seconds:
            raise EngineError(f"vLLM has hung for over {self._stall_seconds:g} s")

    def close(self) -> None:
        self._vllm.close()

    def _count_on_device(self, request: Request) -> int:
        layout, held = self._state.layout, self._mirror.held
        stop = min(layout.count_full(request.hashes, held), layout.last_point(len(request.prompt)))
        return layout.resume_point(request.hashes, stop, held.__contains__)

    def _ticket(self, request: Request) -> Ticket:
        state, hashes = self._state, request.hashes
        planner, size = state.planner, state.planner.chunk_size

        def is_wanted(start: int) -> bool:
            return self._store.wants(planner.saves(hashes, start, start + size)[0])

        starts = range(0, len(hashes) // planner.width * size, size)
        num_saved = size * bisect_left(starts, True, key=is_wanted)
        last = state.layout.last_point(len(request.prompt))
        stored = state.count_available(hashes, range(last))
        stored = max(stored, request.peer.num_blocks if request.peer else 0)
        junction = min(state.count_stored(hashes), last) if state.layout.stateful else 0
        return Ticket(request.id, hashes, num_saved, stored, junction)

    async def _reset(self) -> bool:
        """vLLM refuses while a step or a copy holds pages, so no step may start meanwhile."""
        with suppress(Exception):
            try:
                await self._llm.pause_generation(mode="keep", clear_cache=False)
                return bool(await self._llm.reset_prefix_cache(reset_running_requests=True))
            finally:
                await asyncio.shield(self._llm.resume_generation())
        await self.check_health()
        return False


async def _end_prefill(progress: Progress, output: Any, num_available: int) -> PrefillReport:
    """Report on a prompt at its first token."""
    request, progress.prefill_left = progress.request, None
    found = progress.found or {"device": output.num_cached_tokens or 0}
    if not request.prompt_logprobs:
        return PrefillReport(found, progress.lookup)
    rows, num_top = output.prompt_logprobs[1:], request.logprobs or 0
    logprobs = await asyncio.to_thread(
        PackedLogprobs, read_logprobs(list(request.prompt[1:]), rows, num_top)
    )
    return PrefillReport(found, Lookup(num_available), logprobs)  # vLLM passed over every cache.


def _read_delta(request: Request, output: Any) -> Delta:
    [completion] = output.outputs
    if completion.finish_reason not in (None, "stop", "length"):
        raise EngineError(f"vLLM ended the request: {completion.finish_reason}")
    delta = Delta(list(completion.token_ids), completion.finish_reason)
    if request.logprobs is not None:
        delta.logprobs = list(read_logprobs(delta.tokens, completion.logprobs, request.logprobs))
    return delta
