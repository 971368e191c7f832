"""Starts vLLM as `vllm serve` would, with our scheduler and, for the tiers, our connector."""

import pickle
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm import AsyncEngineArgs
from vllm.config import KVTransferConfig, StructuredOutputsConfig
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor.abstract import Executor

from deployments.config import Settings, StartupError
from deployments.engines.vllm_engine.arguments import find_conflict, find_unstorable, vllm_arguments
from deployments.engines.vllm_engine.core.executor import SIZED
from deployments.engines.vllm_engine.core.scheduler import SchedulerFactory
from deployments.engines.vllm_engine.lora.library import AdapterLibrary
from deployments.engines.vllm_engine.messages import Folder, MirrorCalls, Options, Shape, TierCalls
from deployments.engines.vllm_engine.remote import Host
from deployments.models.config import read_text_config

# vLLM picks its default batch sizes by who is said to use it.
_USAGE = UsageContext.OPENAI_API_SERVER


class RunningVllm:
    """vLLM's processes, with the model loaded. Their calls wait until the hosts have targets."""

    def __init__(self, settings: Settings, model_dir: Path) -> None:
        with ExitStack() as resources:
            path = resources.enter_context(tempfile.TemporaryDirectory(prefix="warmslot-"))
            folder = Folder(Path(path))
            self.mirror_host = Host[MirrorCalls](folder.mirror_address)
            resources.callback(self.mirror_host.close)
            self.tiers_host = Host[TierCalls](folder.tiers_address)
            resources.callback(self.tiers_host.close)
            config, refusal = build_config(settings, model_dir, folder)
            self.llm = AsyncLLM(config, _executor(config), log_stats=True, usage_context=_USAGE)
            resources.callback(self.llm.shutdown)
            self.shape: Shape = pickle.loads(folder.shape_file.read_bytes())
            self._resources = resources.pop_all()
        self.adapters = AdapterLibrary(self.llm, settings, folder.adapters)
        self.tiers_problem = refusal or self.shape.problem
        model = self.llm.vllm_config.model_config
        self.max_context: int = model.max_model_len
        self.dtype = str(model.dtype).removeprefix("torch.")

    def close(self) -> None:
        self._resources.close()


def build_config(settings: Settings, model_dir: Path, folder: Folder) -> tuple[Any, str | None]:
    """Return vLLM's config, and why it has no connector if the settings ask for tiers."""
    arguments, config, problem = vllm_arguments(settings, model_dir), None, None
    if wants_tiers := settings.ram_cache or settings.disk_cache:
        # Even an idle connector costs some models their fastest kernels, or their start.
        problem = find_conflict(settings) or find_unstorable(read_text_config(model_dir))
    if wants_tiers and not problem:
        try:
            config = _create_config(arguments | {"kv_transfer_config": _connector(folder)})
        except ValueError as error:  # If the connector is not its cause, it comes again below.
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
            problem = f"vLLM refuses a KV connector here: {cause.removeprefix('Value error, ')}"
    config = config or _create_config(arguments)
    num_tokens = settings.kv_cache_tokens and settings.kv_cache_tokens // settings.block_size
    options = Options(
        folder,
        settings.hasher,
        settings.chunk_size,
        num_tokens and num_tokens * settings.block_size,
    )
    scheduling = config.scheduler_config
    scheduling.scheduler_cls = SchedulerFactory(scheduling.get_scheduler_cls(), options)
    return config, problem


def _create_config(arguments: dict[str, Any]) -> Any:
    # Our grammars are written for llguidance.
    outputs = arguments.get("structured_outputs_config", {}) | {"backend": "guidance"}
    arguments = arguments | {"structured_outputs_config": StructuredOutputsConfig(**outputs)}
    return AsyncEngineArgs(**arguments).create_engine_config(_USAGE)


def _connector(folder: Folder) -> Any:
    return KVTransferConfig(
        kv_connector="WarmslotConnector",
        kv_connector_module_path="deployments.engines.vllm_engine.connector.hooks",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"folder": str(folder.path)},
    )


def _executor(config: Any) -> Any:
    executor = Executor.get_class(config)
    num_tokens = config.scheduler_config.scheduler_cls.options.kv_cache_tokens
    if not num_tokens or config.cache_config.num_gpu_blocks_override is not None:
        return executor
    if executor not in SIZED:
        raise StartupError(
            f"kv_cache_tokens cannot size {executor.__name__}: "
            "set num_gpu_blocks_override in engine_args"
        )
    return SIZED[executor]
