"""The methods that vLLM calls. It makes one connector in its scheduler and one in each worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec

from cache.hashing import BlockHasher
from deployments.engines.vllm_engine.connector.blocks import KVBlocks
from deployments.engines.vllm_engine.connector.geometry import Geometry
from deployments.engines.vllm_engine.connector.planner import JobPlanner
from deployments.engines.vllm_engine.connector.remote import connect
from deployments.engines.vllm_engine.connector.worker import CopyWorker, Jobs


@dataclass
class _Metadata(KVConnectorMetadata):
    jobs: Jobs


def find_problem(config: Any, groups: list[Any], block_size: int) -> str | None:
    """Say why a cache cannot be stored as chunks of whole blocks, if it cannot."""
    specs = [group.kv_cache_spec for group in groups]
    if len(specs) != 1 or type(specs[0]) not in (FullAttentionSpec, MLAAttentionSpec):
        kinds = ", ".join(sorted({type(spec).__name__ for spec in specs}))
        return f"its layers do not form one group with full attention ({kinds})"
    if specs[0].block_size != block_size:
        return f"vLLM has changed block_size to {specs[0].block_size}"
    for kind in ("pipeline", "decode_context", "prefill_context"):
        if getattr(config.parallel_config, f"{kind}_parallel_size", 1) > 1:
            return f"{kind}_parallel_size is above 1"
    if getattr(config.cache_config, "calculate_kv_scales", False):
        return "its KV scales are calculated anew at each start"
    return None


class WarmslotConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        options = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._block_size = options["block_size"]
        self._service = connect(options["address"])
        self._geometry_file = Path(options["geometry_file"])
        self._problem = find_problem(vllm_config, kv_cache_config.kv_cache_groups, self._block_size)
        hasher = BlockHasher(self._block_size, options["prefix_hash"])
        self._planner = JobPlanner(hasher, options["chunk_size"], self._service)
        self._worker: CopyWorker | None = None
        self._unfilled: set[int] = set()

    @property
    def requires_kv_delivery(self) -> bool:
        return False  # A lost save is only a later miss.

    # In the scheduler

    def on_new_request(self, request: Any) -> None:
        if not self._problem:
            self._planner.add(request)

    def may_load_async(self, request: Any) -> bool:
        return not self._problem

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if self._problem:
            return 0, False
        count = self._planner.count_restorable(request.request_id, num_computed_tokens)
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._planner.restore(request.request_id, blocks.get_block_ids()[0])

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        if self._problem:
            return _Metadata(Jobs())
        scheduled, preempted = (
            scheduler_output.num_scheduled_tokens,
            scheduler_output.preempted_req_ids,
        )
        tables = scheduler_output.kv_connector_block_state.get_block_ids
        return _Metadata(
            self._planner.step(scheduled, preempted or set(), lambda id_: tables(id_)[0])
        )

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        return not self._problem and self._planner.finish(request.request_id, block_ids[0]), None

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        groups = self._kv_cache_config.kv_cache_groups
        if self._problem:
            is_full = [isinstance(group.kv_cache_spec, FullAttentionSpec) for group in groups]
            followed_group = is_full.index(True) if any(is_full) else 0
            Geometry(self._problem, followed_group).write(self._geometry_file)
            return
        names, rank = sorted(groups[0].layer_names), get_tensor_model_parallel_rank()
        kv = KVBlocks([kv_caches[name] for name in names], self._kv_cache_config.num_blocks, rank)
        self._worker = CopyWorker(kv, self._service, rank)
        num_ranks, layer = (
            self._vllm_config.parallel_config.tensor_parallel_size,
            kv_caches[names[0]],
        )
        attention = self._vllm_config.compilation_config.static_forward_context[names[0]]
        layout = f"{attention.get_attn_backend().get_name()} {layer.dtype} {tuple(layer.shape[1:])}"
        bytes_per_token = num_ranks * kv.block_bytes // self._block_size
        Geometry(None, 0, num_ranks, bytes_per_token, layout).write(self._geometry_file)

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        if self._worker and kv_connector_metadata.jobs.preempts:
            self._worker.flush()

    def wait_for_save(self) -> None:
        """Start all copies, and wait for none. vLLM calls this after each forward pass."""
        metadata: Any = self._get_connector_metadata()
        if self._worker:
            self._worker.start(metadata.jobs)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        if not self._worker:
            return set(), set()
        saved, loaded, self._unfilled = self._worker.finished()
        return saved, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._unfilled

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        pass
