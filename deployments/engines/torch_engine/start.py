"""From the settings to a torch engine."""

import pkgutil
from bisect import bisect_right
from functools import partial
from pathlib import Path

import torch

from cache.chunks import ChunkPlanner
from cache.groups import KVLayout
from cache.tiers.interface import ChunkSpec
from cache.tiers.store import ChunkStore
from deployments.config import Settings, StartupError
from deployments.engines.fingerprint import fingerprint, identify
from deployments.engines.interface import ALL_TIERS, LoadedModel, Support
from deployments.engines.scheduling.scheduler import Limits
from deployments.engines.scheduling.state_cache import count_pages
from deployments.engines.sizing import count_threads, cpu_kv_bytes
from deployments.engines.state import ReplicaState
from deployments.engines.torch_engine.adapter_files import check_adapter
from deployments.engines.torch_engine.adapter_pool import AdapterPool
from deployments.engines.torch_engine.engine import TorchEngine
from deployments.engines.torch_engine.model.weights import check_quantization
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.engines.torch_engine.sampling.grammar import Grammars
from deployments.engines.torch_engine.sampling.processors import ProcessorFactory
from deployments.models.registry import read_architecture

# A larger step is hardly faster, and makes every stream in it wait longer for its next token.
BATCH_TOKENS = {"cpu": 256, "cuda": 4096}


def support(model_dir: Path) -> Support:
    try:
        read_architecture(model_dir)
    except ValueError as error:
        return Support(runs=False, note=str(error))
    return Support(runs=True, tiers=ALL_TIERS)


def check(settings: Settings, model_dir: Path) -> None:
    if settings.engine_args:
        raise StartupError("engine_args are vLLM's, and the engine is torch: set engine=vllm")
    check_quantization(model_dir, settings.quantization)
    _import_processors(settings)
    arch = read_architecture(model_dir)
    if (settings.max_context or 0) > arch.max_context:
        raise StartupError(f"max_context is above the model's limit of {arch.max_context} tokens")
    for name in settings.lora_adapters:
        try:
            check_adapter(settings, name, arch)
        except ValueError as error:
            raise StartupError(str(error)) from None


def load_model(settings: Settings, model_dir: Path) -> LoadedModel:
    threads = count_threads(settings)
    torch.set_num_threads(threads)
    runner = ModelRunner(model_dir, settings.device, settings.dtype, settings.quantization)
    layout = runner.cache_shape.layout(settings.block_size, runner.kv_dtype)
    tokens = settings.kv_cache_tokens or _fit_tokens(settings, layout, _kv_bytes(settings, runner))
    num_blocks = tokens // settings.block_size
    if tokens < (settings.max_context or settings.block_size):
        remedy = "lower max_context" if tokens else "run fewer replicas, or set kv_cache_tokens"
        raise StartupError(f"free memory holds KV for only {tokens} tokens: {remedy}")
    batch_tokens = settings.max_batch_tokens or BATCH_TOKENS[runner.device.type]
    limits = Limits(
        settings.max_running,
        batch_tokens,
        settings.batching == "static",
        speculation=settings.speculation,
        state_pages=_state_pages(settings, layout, num_blocks),
    )
    digest = fingerprint(
        identify(model_dir),
        engine="torch",
        dtype=runner.dtype,
        kv_dtype=runner.kv_dtype,
        block_size=settings.block_size,
        chunk_size=settings.chunk_size,
        # Only if it is set, so that chunks from before there was such a setting are still found.
        **({"quantization": settings.quantization} if settings.quantization else {}),
    )
    spec = ChunkSpec(digest, settings.chunk_size, runner.kv_bytes_per_token)
    grammars = Grammars(model_dir, runner.architecture.vocab_size)
    grammars.warm_up()
    custom = _import_processors(settings)

    def start(state: ReplicaState, store: ChunkStore) -> TorchEngine:
        adapters = AdapterPool(partial(runner.load_adapter, settings), settings.max_loras)
        options = threads, grammars, custom, settings.stall_timeout_s, adapters
        return TorchEngine(runner, state, store, limits, *options)

    if not layout.stateful:
        return LoadedModel(spec, num_blocks, runner.dtype, start)
    # One step may save its chunks, and the state at a junction, a prompt's end and an answer's.
    planner = ChunkPlanner(layout, settings.chunk_size)
    burst = batch_tokens // settings.chunk_size + 3 * planner.count_parts(num_blocks)
    return LoadedModel(spec, num_blocks, runner.dtype, start, layout=layout, max_burst=burst)


def _state_pages(settings: Settings, layout: KVLayout, num_blocks: int) -> tuple[int, ...]:
    return count_pages(layout, num_blocks, settings.slots + settings.max_running)


def _fit_tokens(settings: Settings, layout: KVLayout, num_bytes: int) -> int:
    """Return the most tokens whose KV fits, with the state that goes with so many."""

    def count_bytes(num_blocks: int) -> int:
        pages = num_blocks, *_state_pages(settings, layout, num_blocks)
        return sum(n * group.page_bytes for n, group in zip(pages, layout.groups, strict=True))

    counts = range(1, num_bytes // layout.groups[0].page_bytes + 1)
    return settings.block_size * bisect_right(counts, num_bytes, key=count_bytes)


def _import_processors(settings: Settings) -> list[ProcessorFactory]:
    factories = []
    for path in settings.logits_processors:
        try:
            factories.append(pkgutil.resolve_name(path))
        except Exception as error:  # Importing runs the operator's code.
            raise StartupError(f"logits_processors: cannot import {path!r}: {error}") from None
        if not callable(factories[-1]):
            raise StartupError(f"logits_processors: {path!r} is not a class or a function")
    return factories


def _kv_bytes(settings: Settings, runner: ModelRunner) -> int:
    if runner.device.type == "cuda":
        torch.cuda.empty_cache()
        return int(0.8 * torch.cuda.mem_get_info(runner.device)[0])
    return cpu_kv_bytes(settings)
