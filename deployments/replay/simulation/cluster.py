"""The real routers before simulated replicas, on a virtual clock."""

import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from cache.hashing import BlockHash, BlockHasher
from cache.marks import Mark
from cache.options import CacheOptions
from deployments.engines.scheduling.scheduler import Limits
from deployments.protocol import Delta, Request, Start
from deployments.replay.report.summary import Sample
from deployments.replay.simulation.clock import Clock
from deployments.replay.simulation.contender import Contender, Gate
from deployments.replay.simulation.replica import TOKEN, SimulatedReplica
from deployments.replay.simulation.scenario import Scenario
from deployments.replay.simulation.traffic import Turn
from router.admission import Admission
from router.messages import News, Placed
from router.policy import Prompt
from router.router import Decision, Router

# The router remembers so many blocks. With larger ones than a server has, it must keep fewer.
_SERVED_BLOCK_SIZE = 16
_POLL_SECONDS = 1  # A replica answers at least so often, even if nothing has happened.
_GOSSIP_SECONDS = 0.005  # from one ingress to the others


@dataclass(frozen=True)
class _TraceHasher(BlockHasher):
    """A trace has no tokens. Here a request's salt is its id, which finds its chain.

    Where the trace does not name an answer's blocks, nothing could hit them, and none is cached.
    """

    chains: dict[str, Sequence[BlockHash]] = field(default_factory=dict)

    def extend(self, hashes: list[BlockHash], tokens: Sequence[int], salt: str = "") -> None:
        hashes += self.chains[salt][len(hashes) : len(tokens) // self.block_size]


@dataclass(eq=False, slots=True)
class _Ingress:
    router: Router
    gate: Gate


@dataclass(slots=True)
class _Pending:
    ingress: _Ingress
    turn: Turn
    request: Request
    arrival: float
    decision: Decision | None = None
    held: float = 0.0
    ttft: float = 0.0
    start: Start | None = None


class Cluster:
    def __init__(
        self, scenario: Scenario, block_size: int, contender: Contender, clock: Clock
    ) -> None:
        self._scenario, self._clock, parts = scenario, clock, scenario.parts
        options = CacheOptions(
            chunk_size=-(-256 // block_size) * block_size,
            cache_control_share=scenario.cache_control_share,
        )
        options = options if "leases" in parts else replace(options, slots=0)
        limits = Limits(
            scenario.max_running,
            scenario.max_batch_tokens,
            short_first="short-first" in parts,
            overtakes=scenario.overtakes,
        )
        self._ingresses: list[_Ingress] = []
        for number in range(scenario.ingresses if scenario.policy == "warmslot" else 1):
            router = Router(
                block_size,
                options.slot_prompt_similarity,
                contender.policy,
                pulls="pulls" in parts,
                learns={"leases", "learning"} <= parts,
                tell=partial(self._tell, number),
                horizon=min(1, _SERVED_BLOCK_SIZE / block_size),
            )
            gate = contender.gate(router, scenario.max_hold_s * ("admission" in parts))
            self._ingresses.append(_Ingress(router, gate))
        self._balancer = random.Random(scenario.seed)
        self._contender = contender
        self._hasher, self._names = _TraceHasher(block_size), map(str, count())
        self._pending: dict[str, _Pending] = {}
        self._unreported: set[str] = set()
        self._is_reviewing = False
        self._replicas: dict[str, SimulatedReplica] = {}
        for name in map(str, range(scenario.replicas)):
            self._replicas[name] = SimulatedReplica(
                name,
                scenario,
                self._hasher,
                options,
                partial(contender.scheduler, limits=limits),
                self._clock,
                self._replicas,
                on_delta=self._hear,
                on_change=partial(self._notice, name),
            )
            for ingress in self._ingresses:
                ingress.router.replicas[name] = ingress.router.new_index(name)
            self._report(name)

    def send(self, turn: Turn) -> None:
        traced, name, now = turn.traced, next(self._names), self._clock.now
        hashes = list(traced.hashes)
        self._hasher.chains[name] = [*hashes, *traced.answer_hashes]
        marker = (TOKEN,) if traced.calls_tool else ()
        prompt = array("I", [TOKEN]) * traced.num_tokens
        request = Request(name, prompt, hashes, traced.num_output, salt=name, call_marker=marker)
        if traced.keep_s:
            request = replace(request, marks=(Mark(traced.keep_s),))
        ingress = self._balancer.choice(self._ingresses)
        self._pending[name] = _Pending(ingress, turn, request, now)
        self._contender.arrived(name, turn, now)
        self._submit(ingress.gate.offer(Prompt(name, hashes, traced.num_tokens), now))

    def _submit(self, decisions: list[Decision]) -> None:
        for decision in decisions:
            pending = self._pending[decision.prompt.request_id]
            pending.decision, pending.held = decision, self._clock.now - pending.arrival
            self._replicas[decision.chosen.replica.id].submit(pending.request, decision.proposal)
        deadlines = [each.gate.deadline for each in self._ingresses if each.gate.held]
        if deadlines and not self._is_reviewing:
            self._is_reviewing = True
            self._clock.at(min(self._clock.now + _POLL_SECONDS, *deadlines), self._review)

    def _review(self) -> None:
        self._is_reviewing = False
        for name in self._replicas:
            self._notice(name)
        for ingress in self._ingresses:
            self._submit(ingress.gate.review(self._clock.now))

    def _tell(self, sender: int, news: News) -> None:
        heard = self._clock.now + _GOSSIP_SECONDS
        for number, ingress in enumerate(self._ingresses):
            if number != sender:
                self._clock.at(heard, partial(self._overhear, ingress.gate, news))

    def _overhear(self, gate: Gate, news: News) -> None:
        assert isinstance(gate, Admission)
        gate.hear(news, self._clock.now)
        if gate.held and isinstance(news, Placed):
            self._submit(gate.review(self._clock.now))

    def _hear(self, name: str, delta: Delta) -> None:
        pending, now = self._pending[name], self._clock.now
        decision, request, router = pending.decision, pending.request, pending.ingress.router
        assert decision
        if delta.start:
            router.prefilled(decision)
            pending.ttft, pending.start = now - pending.arrival, delta.start
        if delta.finish_reason:
            num_output = request.max_tokens
            router.ended(decision, num_output, request.ending([TOKEN] * num_output), now)
            times = pending.arrival, pending.ttft, now - pending.arrival
            start = pending.start
            assert start
            tokens = len(request.prompt), start.cached_tokens, num_output
            del self._pending[name], self._hasher.chains[name]
            self._contender.answered(name, now)
            sample = Sample(*times, *tokens, pending.held, start.missed, bool(request.marks))
            pending.turn.on_end(sample)

    def _notice(self, name: str) -> None:
        """A change reaches the router after the delay, with any that came meanwhile."""
        if name not in self._unreported:
            self._unreported.add(name)
            heard = self._clock.now + self._scenario.event_delay_s
            self._clock.at(heard, partial(self._report, name))

    def _report(self, name: str) -> None:
        self._unreported.discard(name)
        replica, now = self._replicas[name], self._clock.now
        first = self._ingresses[0].router.replicas[name]
        update = replica.state.update(first.seq, replica.load(), now)
        for ingress in self._ingresses:
            index = ingress.router.replicas[name]
            num_before = index.num_requests
            index.apply(update, now)
            if ingress.gate.held and index.num_requests < num_before:
                self._submit(ingress.gate.review(now))
