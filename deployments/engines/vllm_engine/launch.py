"""Starts vLLM with our connector and its KV events turned on."""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs
from vllm.config import KVEventsConfig, KVTransferConfig, StructuredOutputsConfig
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from cache.hashing import BlockHasher
from deployments.engines.interface import EngineStats
from deployments.engines.vllm_engine.connector.geometry import Geometry


class StepLogger(StatLoggerBase):
    """Keeps the figures that vLLM reports after each step."""

    def __init__(self, vllm_config: Any = None, engine_index: int = 0) -> None:
        self.stats = EngineStats()
        self.num_running = 0
        self.cache_usage = 0.0
        self.last_sign_of_life = 0.0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
        self.last_sign_of_life = time.monotonic()
        if scheduler_stats:
            self.num_running = scheduler_stats.num_running_reqs
            self.cache_usage = scheduler_stats.kv_cache_usage
        if iteration_stats:
            self.stats.preemptions += iteration_stats.num_preempted_reqs

    def log_engine_initialized(self) -> None:
        pass


class RunningVllm:
    """vLLM's processes, with the model loaded. They call the replica only once it sends work."""

    def __init__(self, arguments: dict[str, Any], hasher: BlockHasher, chunk_size: int) -> None:
        self.steps = StepLogger()
        with ExitStack() as resources:
            # Events hold prompt tokens, so all sockets are files in a private folder.
            folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="warmslot-"))
            self.event_endpoints = f"ipc://{folder}/events", f"ipc://{folder}/replay"
            self.tiers_address = f"{folder}/tiers"
            geometry_file = Path(folder, "geometry.json")
            connector_options = {
                "address": self.tiers_address,
                "geometry_file": str(geometry_file),
                "block_size": hasher.block_size,
                "prefix_hash": hasher.algorithm,
                "chunk_size": chunk_size,
            }
            engine_args = _engine_args(arguments, *self.event_endpoints, connector_options)
            loggers: list[Any] = [lambda *args, **kwargs: self.steps]
            self.llm = AsyncLLM.from_engine_args(engine_args, stat_loggers=loggers)
            resources.callback(self.llm.shutdown)
            self.geometry = Geometry.read(geometry_file)
            self._resources = resources.pop_all()
        cache = self.llm.vllm_config.cache_config
        num_tokens = (cache.num_gpu_blocks - 1) * cache.block_size  # vLLM keeps one for itself.
        self.num_blocks: int = num_tokens // hasher.block_size
        model = self.llm.vllm_config.model_config
        self.max_context: int = model.max_model_len
        self.dtype = str(model.dtype).removeprefix("torch.")

    def close(self) -> None:
        self._resources.close()


def _engine_args(
    arguments: dict[str, Any], events: str, replay: str, connector_options: dict[str, Any]
) -> Any:
    # Our grammars are written for llguidance.
    outputs = arguments.pop("structured_outputs_config", {}) | {"backend": "guidance"}
    return AsyncEngineArgs(
        **arguments,
        structured_outputs_config=StructuredOutputsConfig(**outputs),
        kv_events_config=KVEventsConfig(
            enable_kv_cache_events=True, endpoint=events, replay_endpoint=replay
        ),
        kv_transfer_config=KVTransferConfig(
            kv_connector="WarmslotConnector",
            kv_connector_module_path="deployments.engines.vllm_engine.connector.hooks",
            kv_role="kv_both",
            kv_load_failure_policy="recompute",
            kv_connector_extra_config=connector_options,
        ),
    )
