"""The adapter around vLLM's `AsyncLLM`."""

import asyncio
import math
import tempfile
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing, suppress
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from vllm import AsyncEngineArgs
from vllm.config import KVEventsConfig, KVTransferConfig, StructuredOutputsConfig
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from cache.chunks import Chunk
from cache.hashing import count_held
from cache.tiers.store import ChunkStore
from deployments.engines.state import ReplicaState, due
from deployments.engines.vllm_engine.connector.remote import Host
from deployments.engines.vllm_engine.connector.service import Geometry, TierService
from deployments.engines.vllm_engine.events import EventBridge
from deployments.engines.vllm_engine.params import read_logprobs, sampling_params
from deployments.engines.vllm_engine.resuming import resume
from deployments.protocol import (
    Delta,
    EngineError,
    InvalidRequestError,
    Request,
    Start,
    UnavailableError,
)
from router.messages import Load
from router.misses import Findings

_MIN_MEASURED_TOKENS = 64


class _Stats(StatLoggerBase):
    def __init__(self, vllm_config: Any = None, engine_index: int = 0) -> None:
        self.num_running = self.num_preemptions = 0
        self.cache_usage = 0.0
        self.last_sign_of_life = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
        self.last_sign_of_life = time.monotonic()
        if scheduler_stats:
            self.num_running = scheduler_stats.num_running_reqs
            self.cache_usage = scheduler_stats.kv_cache_usage
        if iteration_stats:
            self.num_preemptions += iteration_stats.num_preempted_reqs

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    """Create it on the event loop that will read its streams."""

    def __init__(
        self,
        arguments: dict[str, Any],
        state: ReplicaState,
        open_store: Callable[[Geometry], ChunkStore],
    ) -> None:
        self._state = state
        self._stats = _Stats()
        self._service = TierService(state, open_store)
        self._prefilling: dict[str, int] = {}  # the tokens that each is expected to compute
        self._last_prefill_end = 0.0
        self.stall_seconds = math.inf
        with ExitStack() as resources:
            self._llm = self._launch(arguments, resources)
            self._resources = resources.pop_all()
        self.store = self._service.store
        self._resources.callback(self.store.close)
        self._bridge.translator.group = self._service.geometry.followed_group
        config = self._llm.vllm_config
        self.max_context: int = config.model_config.max_model_len
        num_tokens = (config.cache_config.num_gpu_blocks - 1) * config.cache_config.block_size
        self._num_blocks: int = num_tokens // state.hasher.block_size  # vLLM keeps one for itself.

    @property
    def num_preemptions(self) -> int:
        return self._stats.num_preemptions

    @property
    def num_waiting(self) -> int:
        return max(0, len(self._service.requests) - self._stats.num_running)

    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        return resume(request, self._generate) if request.output else self._generate(request)

    async def _generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        arrival, size = time.monotonic(), self._state.hasher.block_size
        if not self._service.requests:
            self._stats.last_sign_of_life = arrival
        with self._state.lock:
            self._service.requests[request.id] = request
            self._service.starts[request.id] = Start({})
            num_cached = count_held(request.hashes, self._bridge.translator.held)
            available = self._state.count_available(request.hashes, num_cached)
            place = due(request, arrival) + self._state.lateness(request, num_cached, arrival)
        self._prefilling[request.id] = len(request.prompt) - num_cached * size
        try:
            outputs = self._llm.generate(
                tokens_input(request.prompt, cache_salt=request.salt or None),
                sampling_params(request),
                request.id,
                priority=int(1000 * place),
            )
            async with aclosing(outputs):  # Closing them aborts the request.
                async for output in outputs:
                    delta = self._delta(request, output, arrival)
                    if delta.start and request.prompt_logprobs:  # vLLM passed over every cache.
                        delta.start.findings = Findings(available)
                    yield delta
        except EngineError:
            raise
        except (ValueError, VLLMClientError) as error:
            raise InvalidRequestError(f"vLLM refused the request: {error}") from None
        except Exception as error:
            kind = UnavailableError if self._llm.errored else EngineError
            raise kind(f"vLLM failed with {type(error).__name__}") from error
        finally:
            self._prefilling.pop(request.id, None)
            with self._state.lock:
                del self._service.requests[request.id], self._service.starts[request.id]

    def load(self) -> Load:
        num_requests = len(self._service.requests)
        num_running = min(self._stats.num_running, num_requests)
        used = round(self._stats.cache_usage * self._num_blocks)
        cached = max(0, len(self._bridge.translator.held) - used)
        blocks = max(0, self._num_blocks - cached - used), cached, used
        queue = tuple(self._prefilling.values())
        return Load(num_running, num_requests - num_running, queue, *blocks, exports=False)

    def own_metrics(self) -> list[Metric]:
        return [family for family in REGISTRY.collect() if family.name.startswith("vllm:")]

    async def export(self, chunk: Chunk) -> bytes | None:
        return None  # Its blocks are in another process.

    async def clear(self) -> None:
        translator = self._bridge.translator
        num_clears, deadline = translator.num_clears, time.monotonic() + 30
        while not await self._reset():  # It refuses while a copy holds blocks.
            if time.monotonic() > deadline:
                raise EngineError("vLLM would not reset its cache")
            await asyncio.sleep(0.05)
        with self._state.lock:
            if translator.num_clears == num_clears:
                translator.clear(ahead_of_event=True)

    async def check_health(self) -> None:
        if self._llm.errored or not self._bridge.thread.is_alive():
            raise EngineError("vLLM's engine process has died")
        silence = time.monotonic() - self._stats.last_sign_of_life
        if self._service.requests and silence > self.stall_seconds:
            raise EngineError(f"vLLM has hung for over {self.stall_seconds:g} s")

    def close(self) -> None:
        self._resources.close()

    def _launch(self, arguments: dict[str, Any], resources: ExitStack) -> Any:
        # Events hold prompt tokens, so their sockets are files in a private folder.
        folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="warmslot-"))
        endpoint, replay_endpoint = f"ipc://{folder}/events", f"ipc://{folder}/replay"
        self._bridge = EventBridge(self._state, endpoint, replay_endpoint)
        resources.callback(self._bridge.close)
        host = Host(self._service)
        resources.callback(host.close)
        # Our grammars are written for llguidance.
        outputs = arguments.pop("structured_outputs_config", {}) | {"backend": "guidance"}
        engine_args = AsyncEngineArgs(
            **arguments,
            structured_outputs_config=StructuredOutputsConfig(**outputs),
            kv_events_config=KVEventsConfig(
                enable_kv_cache_events=True, endpoint=endpoint, replay_endpoint=replay_endpoint
            ),
            kv_transfer_config=KVTransferConfig(
                kv_connector="WarmslotConnector",
                kv_connector_module_path="deployments.engines.vllm_engine.connector.hooks",
                kv_role="kv_both",
                kv_load_failure_policy="recompute",
                kv_connector_extra_config={
                    "address": host.address,
                    "block_size": self._state.hasher.block_size,
                    "prefix_hash": self._state.hasher.algorithm,
                    "chunk_size": self._state.planner.chunk_size,
                },
            ),
        )
        loggers: list[Any] = [lambda *args, **kwargs: self._stats]
        llm = AsyncLLM.from_engine_args(engine_args, stat_loggers=loggers)
        resources.callback(llm.shutdown)
        return llm

    async def _reset(self) -> bool:
        with suppress(Exception):
            return bool(await self._llm.reset_prefix_cache(reset_running_requests=True))
        await self.check_health()
        return False

    def _delta(self, request: Request, output: Any, arrival: float) -> Delta:
        [completion] = output.outputs
        if completion.finish_reason not in (None, "stop", "length"):
            raise EngineError(f"vLLM ended the request: {completion.finish_reason}")
        delta = Delta(list(completion.token_ids), completion.finish_reason)
        if request.logprobs is not None:
            delta.logprobs = read_logprobs(delta.tokens, completion.logprobs, request.logprobs)
        if self._prefilling.pop(request.id, None) is not None:
            delta.start = self._service.starts[request.id]
            restored = delta.start.found
            delta.start.found = restored or {"device": output.num_cached_tokens or 0}
            if request.prompt_logprobs:
                delta.start.prompt_logprobs = read_logprobs(
                    request.prompt[1:], output.prompt_logprobs[1:], request.logprobs or 0
                )
            num_computed, now = len(request.prompt) - delta.start.cached_tokens, time.monotonic()
            if num_computed >= _MIN_MEASURED_TOKENS and not restored:
                with self._state.lock:  # Prefills take turns, so each is timed from the last.
                    self._state.rates.computed(
                        num_computed, now - max(arrival, self._last_prefill_end)
                    )
                self._last_prefill_end = now
        return delta
