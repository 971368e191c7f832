"""Our part of vLLM's scheduler. It takes leases, sends reports, and lets urgent prompts by."""

import logging
import pickle
import time
from collections import deque
from dataclasses import dataclass
from math import ceil
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from cache.chunks import ChunkPlanner
from cache.eviction import Leases
from cache.marks import Marked
from cache.profile import Work
from cache.slots import Slot, SlotLeases
from deployments.engines.vllm_engine.connector.geometry import Geometry
from deployments.engines.vllm_engine.connector.planner import JobPlanner
from deployments.engines.vllm_engine.core.directory import Directory
from deployments.engines.vllm_engine.core.groups import GroupMap, map_groups
from deployments.engines.vllm_engine.core.link import Link
from deployments.engines.vllm_engine.core.pool import WarmslotPool
from deployments.engines.vllm_engine.core.tracked import Tracked
from deployments.engines.vllm_engine.core.urgency import Urgency
from deployments.engines.vllm_engine.messages import Options, Report, Shape, Status, Ticket
from deployments.engines.vllm_engine.remote import connect

_HEARTBEAT_SECONDS = 0.1  # between reports that say only that tokens were computed

# vLLM warns that a custom scheduler may lose asynchronous scheduling. Ours keeps it.
logging.getLogger("vllm.config.scheduler").addFilter(
    lambda record: "SchedulerFactory(" not in record.getMessage()
)


@dataclass(frozen=True)
class SchedulerFactory:
    """Stands in vLLM's config for a class, and adds ours to the one that vLLM had chosen."""

    base: type
    options: Options

    def __call__(self, **arguments: Any) -> Any:
        return type(self.base.__name__, (WarmslotScheduler, self.base), {})(self.options, arguments)


class WarmslotScheduler(Scheduler):
    def __init__(self, options: Options, arguments: dict[str, Any]) -> None:
        super().__init__(**arguments)
        self.max_num_scheduled_tokens: int
        self._hasher, self._pool = options.hasher, self.kv_cache_manager.block_pool
        groups, self._shape = self._survey(options)
        planner, leases = self._shape.planner, Leases()
        marks = Leases(beside=leases)
        self._leases = {Slot: SlotLeases(leases, planner), Marked: SlotLeases(marks, planner)}
        self._directory = Directory(groups, self._pool.blocks, marks)
        self._tracked: dict[str, Tracked] = {}
        # With drafts, a step need not end where a page does, and its state may be taken back.
        WarmslotPool.take_over(self._pool, self._directory, self._tracked, not self.num_spec_tokens)
        if self._shape.geometry:
            tiers = connect(options.folder.tiers_address)
            self.connector.planner = JobPlanner(
                self._shape, self._tracked, self._directory, self._pool, tiers
            )
        self._link = Link(connect(options.folder.mirror_address))
        self._news, self._last_status, self._last_heartbeat = Report(), Status(), 0.0
        self._num_preemptions = self._num_recomputed = 0
        self._under_way: deque[tuple[Work, float]] = deque()  # steps, and when each was scheduled
        self._timed: list[tuple[Work, float]] = []
        self._last_step_end = 0.0
        self._urgency = Urgency(self.max_num_scheduled_tokens)
        options.folder.shape_file.write_bytes(pickle.dumps(self._shape))

    def add_request(self, request: Any) -> None:
        ticket = Ticket.unpack(request.sampling_params.extra_args.pop("warmslot"))
        tracked = Tracked(request, ticket, self._hasher, self._shape.planner)
        self._tracked[request.request_id] = tracked
        if ticket.num_urgent:
            self._urgency.add(request, ticket.num_urgent, time.monotonic())
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._directory.now = time.monotonic()
        for slot in self._link.take_slots():
            self._leases[type(slot)].update(slot)
        step = self.running, self.current_step + 1, self._directory.now
        self.max_num_scheduled_tokens = self._urgency.make_way(*step)
        output = super().schedule(*args, **kwargs)
        self._urgency.scheduled(output.num_scheduled_tokens)
        if scheduled := output.num_scheduled_tokens.items():
            work = Work.of(self._count_span(self._tracked[name], n) for name, n in scheduled)
            self._under_way.append((work, self._directory.now))
        self._report()
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        now = self._directory.now = time.monotonic()
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        # vLLM takes empty steps while it waits for anything, so those are no sign of life.
        if scheduler_output.total_num_scheduled_tokens:
            self._time_step(now)
        self._report()
        return outputs

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().reset_prefix_cache(*args, **kwargs)
        finally:
            self._report()  # An idle engine takes no step.

    def _get_local_prefix_cache_hit(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM keeps state where a prompt parts from what the device has. Add the tiers to that."""
        pages, num_found, junction, *rest = super()._get_local_prefix_cache_hit(
            request, *args, **kwargs
        )
        tracked, size = self._tracked[request.request_id], self._hasher.block_size
        if tracked.ticket.junction * size > num_found:
            junction = max(junction, tracked.ticket.junction * size)
        tracked.junction = junction // size
        return pages, num_found, junction, *rest

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        # vLLM caches a page when it schedules its tokens, and may take back that same step.
        for table in self.kv_cache_manager.get_blocks(request.request_id).blocks:
            ahead = (
                p for p in table if (p.block_hash_num_tokens or 0) > request.num_computed_tokens
            )
            self._pool.evict_blocks({page.block_id for page in ahead})
        self._tracked[request.request_id].is_running = False
        if self._shape.geometry:
            self.connector.planner.let_go(request.request_id)
        self._num_preemptions += 1
        super()._preempt_request(request, *args, **kwargs)

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._directory.now = time.monotonic()  # An abort comes between steps.
        result = super()._free_request(request, *args, **kwargs)
        self._news.finished.append(self._tracked.pop(request.request_id).ticket.request_id)
        return result

    def _survey(self, options: Options) -> tuple[GroupMap, Shape]:
        """Decide, here alone, whether the tiers are on. The workers have said what they found."""
        managers = self.kv_cache_manager.coordinator.single_type_managers
        groups = map_groups(managers, self._hasher.block_size)
        geometry, problem, chunk_size = None, None, self._hasher.block_size
        if self.connector is not None:
            found = Geometry.read(options.folder.geometry_file)
            if not (problem := found.problem or self._find_problem(groups)):
                geometry, chunk_size = found, options.chunk_size
                groups = groups.weighed(found.page_bytes)
        layout = groups.layout
        full = layout.full or 0  # or, for want of one, any group
        num_pages = (self._pool.num_gpu_blocks - 1) // max(1, len(groups.theirs[full]))
        planner = ChunkPlanner.fitted(layout, chunk_size)
        num_blocks = num_pages * layout.width(full)
        # A step's chunks, and the state at a junction and at the end of a prompt.
        burst = self.max_num_scheduled_tokens // planner.chunk_size
        burst += 2 * planner.count_parts(planner.floor(num_blocks))
        return groups, Shape(planner, num_blocks, burst, geometry, problem)

    def _find_problem(self, groups: GroupMap) -> str | None:
        if not self.cache_config.enable_prefix_caching:
            return "vLLM has turned prefix caching off for it"
        if not groups.is_whole:
            return "the pages of some of its layers do not line up with the others'"
        if groups.layout.full is None:
            return "none of its layers has full attention"
        if groups.layout.stateful and self.num_spec_tokens:
            return "its state cannot be taken while vLLM speculates"
        if getattr(self.kv_cache_manager.coordinator, "enable_partial_hash_hits", False):
            return "vLLM matches its prefixes in the middle of a page"
        return None

    def _time_step(self, now: float) -> None:
        """A step is scheduled while the one before it runs, and begins when that one ends."""
        work, scheduled = self._under_way.popleft()
        self._timed.append((work, now - max(scheduled, self._last_step_end)))
        self._last_step_end = now
        if now > self._last_heartbeat + _HEARTBEAT_SECONDS:
            self._news.steps, self._timed, self._last_heartbeat = self._timed, [], now

    def _count_span(self, tracked: Tracked, num_tokens: int) -> tuple[int, int, bool]:
        """Note a request's part in a step, and return it as `Work` takes it."""
        request, tracked.is_running = tracked.request, True
        start = request.num_computed_tokens - num_tokens
        # Drafts, and tokens that are not yet sampled, lie beyond `num_tokens`.
        stop = min(request.num_computed_tokens, request.num_tokens)
        self._num_recomputed += max(0, min(stop, tracked.num_ever_computed) - start)
        tracked.num_ever_computed = max(tracked.num_ever_computed, stop)
        if start < request.num_prompt_tokens:
            self._news.prefill_left[tracked.ticket.request_id] = request.num_prompt_tokens - start
        return start, num_tokens, start >= request.num_tokens - 1

    def _report(self) -> None:
        pool, news = self._pool, self._news
        num_pages = pool.num_gpu_blocks - 1  # vLLM keeps one for itself.
        used = num_pages - pool.get_num_free_blocks()
        cached = max(0, len(pool.cached_block_hash_to_block) - used)
        scale = self._shape.num_blocks / num_pages
        blocks = ceil(used * scale), ceil(cached * scale)
        news.status = Status(
            len(self.running), *blocks, self._num_preemptions, self._num_recomputed
        )
        news.events = self._directory.take_events()
        if news != Report(self._last_status):
            self._link.send(news)
            self._news, self._last_status = Report(), news.status
