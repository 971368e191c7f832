"""Checks and builds the engine that the settings ask for, sized for this machine."""

import logging
from pathlib import Path

import torch

from cache.tiers.interface import ChunkSpec, TierObserver
from cache.tiers.store import ChunkStore
from deployments.config import Settings, StartupError
from deployments.engine.interface import LocalEngine
from deployments.engine.scheduler import Limits
from deployments.engine.state import ReplicaState
from deployments.engine.torch_engine.architecture import read_architecture
from deployments.engine.torch_engine.engine import TorchEngine
from deployments.engine.torch_engine.runner import ModelRunner
from deployments.fingerprint import fingerprint
from deployments.machine import count_cores, free_memory

logger = logging.getLogger(__name__)

# A larger step is hardly faster, and makes every stream in it wait longer for its next token.
_BATCH_TOKENS = {"cpu": 256, "cuda": 4096}


def check_model(settings: Settings, model_dir: Path) -> None:
    """Refuse a model that the engine cannot run, from its config alone."""
    limit = read_architecture(model_dir).max_context
    if (settings.max_context or 0) > limit:
        raise StartupError(f"max_context is above the model's limit of {limit} tokens")


def start_engine(
    settings: Settings, model_dir: Path, state: ReplicaState, observer: TierObserver
) -> LocalEngine:
    threads = settings.threads or max(1, count_cores() // (settings.replicas or 1))
    torch.set_num_threads(threads)
    runner = ModelRunner(model_dir, settings.device, settings.dtype)
    tokens = settings.kv_cache_tokens or _kv_bytes(settings, runner) // runner.kv_bytes_per_token
    if tokens < (settings.max_context or settings.block_size):
        raise StartupError(f"free memory holds KV for only {tokens} tokens: lower max_context")
    batch_tokens = settings.max_batch_tokens or _BATCH_TOKENS[runner.device.type]
    limits = Limits(settings.max_running, batch_tokens, settings.batching == "static")
    digest = fingerprint(
        model_dir,
        engine="torch",
        dtype=runner.dtype,
        kv_dtype=runner.kv_dtype,
        block_size=settings.block_size,
        chunk_size=settings.chunk_size,
    )
    spec = ChunkSpec(digest, settings.chunk_size, runner.kv_bytes_per_token)
    store = _open_store(settings, state, observer, spec)
    return TorchEngine(runner, state, store, limits, tokens, threads)


def _open_store(
    settings: Settings, state: ReplicaState, observer: TierObserver, spec: ChunkSpec
) -> ChunkStore:
    for name in ("ram_cache", "disk_cache"):
        if 0 < getattr(settings, name) < spec.num_bytes:
            logger.warning("%s holds nothing: one chunk takes %d bytes", name, spec.num_bytes)
    return ChunkStore(spec, settings.tier_limits, state.lock, state.log, state.leases, observer)


def _kv_bytes(settings: Settings, runner: ModelRunner) -> int:
    if runner.device.type == "cuda":
        torch.cuda.empty_cache()
        return int(0.8 * torch.cuda.mem_get_info(runner.device)[0])
    return free_memory() // 3 // (settings.replicas or 1)
