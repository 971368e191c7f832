"""Pool, slots and scheduler under random arrivals, aborts and a tiny pool."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from cache.keys import shorten
from cache.slots import SlotSummary
from deployments.engines.scheduling.transfers import Save
from router.index import ReplicaIndex
from router.messages import Repair
from tests.toy import ToyReplica, expected_output


class ReplicaMachine(RuleBasedStateMachine):
    @initialize(
        block_size=st.sampled_from([1, 2, 4]),
        slots=st.integers(0, 3),
        algorithm=st.sampled_from(["sha256", "murmur3"]),
        max_running=st.integers(1, 5),
        max_batch_tokens=st.integers(1, 12),
        static_batching=st.booleans(),
        speculation=st.booleans(),
        chunk_size=st.sampled_from([4, 8]),
        ram_chunks=st.sampled_from([0, 2, 20]),
        window=st.sampled_from([0, 0, 2, 7]),
        is_recurrent=st.sampled_from([False, False, True]),
        spare_pages=st.sampled_from([0, 1, 4, 30]),
    )
    def start(self, block_size, spare_pages, **options):
        least = [2 * -(-(options["window"] - 1) // block_size) + 2] if options["window"] else []
        least += [3] if options["is_recurrent"] else []
        pages = tuple(count + spare_pages for count in least)
        self.replica = ToyReplica(24 // block_size, block_size, state_pages=pages, **options)
        self.pools = [group.pool for group in self.replica.scheduler.states.groups.values()]
        self.replica.copies_at_once = False
        self.index = ReplicaIndex("replica")
        self.expected, self.aborted, self.conversations = {}, set(), [[]]

    @rule(data=st.data(), tail=st.lists(st.integers(0, 1), min_size=1, max_size=6))
    def arrive(self, data, tail):
        earlier = data.draw(st.sampled_from(self.conversations))
        prompt = earlier[: data.draw(st.integers(0, 12))] + tail
        max_tokens = data.draw(st.integers(1, 25 - len(prompt)))
        answer = expected_output(prompt, max_tokens)
        self.expected[self.replica.add(prompt, max_tokens)] = answer
        self.conversations.append(prompt + answer)

    @rule(steps=st.integers(1, 6))
    def step(self, steps):
        for _ in range(steps):
            had_work = bool(self.replica.active)
            assert (
                self.replica.step().spans
                or self.replica.scheduler.transfers.pending
                or not had_work
            )

    @rule()
    def copy(self):
        self.replica.copy()

    @rule()
    def clear(self):
        self.replica.scheduler.clear()
        self.replica.copy()
        self.replica.state.slots.clear()
        self.replica.store.clear()
        assert not self.replica.pool.by_hash

    @precondition(lambda self: self.replica.active)
    @rule(data=st.data(), during_step=st.booleans())
    def abort(self, data, during_step):
        request_id = data.draw(st.sampled_from(list(self.replica.active)))
        self.aborted.add(request_id)
        if during_step:
            self.replica.step(meanwhile=lambda: self.replica.abort(request_id))
        else:
            self.replica.abort(request_id)

    @rule(seconds=st.sampled_from([1, 50, 1000]))
    def wait(self, seconds):
        self.replica.now += seconds

    @rule(count=st.integers(0, 5))
    def evict(self, count):
        expected = min(count, self.replica.pool.num_cached)
        assert self.replica.pool.evict(count) == expected

    @rule()
    def repair_events(self):
        load = self.replica.scheduler.load()
        self.index.apply(update := self.replica.state.update(self.index.seq, load, 0, Repair()), 0)
        assert not self.index.compare(update)
        self.index.device.clear()
        repair = Repair(self.index.compare(update))
        self.index.apply(self.replica.state.update(self.index.seq, load, 0, repair), 0)

    @rule()
    def lose_events(self):
        self.index.seq = None

    @invariant()
    def references_are_exactly_those_of_running_requests_and_copies(self):
        pool = self.replica.pool
        held = Counter(block for s in self.replica.scheduler.running for block in s.blocks)
        for transfer in self.replica.scheduler.transfers.pending:
            is_save = isinstance(transfer, Save)
            held.update(
                transfer.held
                if is_save
                else transfer.blocks[transfer.plan.start : transfer.plan.stop]
            )
        assert pool.references == [held[block] for block in range(pool.num_blocks)]
        assert pool.num_in_use == len(held)
        assert held or not self.replica.scheduler.transfers.num_saving
        assert pool.num_cached == len(set(pool.by_hash.values()) - set(held))

    @invariant()
    def events_replay_to_the_pool_and_the_slots(self):
        state = self.replica.state
        self.index.apply(state.update(self.index.seq, self.replica.scheduler.load(), 0), 0)
        held = set(self.replica.pool.by_hash).union(*(pool.by_hash for pool in self.pools))
        assert set(self.index.device) == set(shorten(held))
        assert len(self.index.ram) == len(self.replica.store.ram)
        assert all(key in self.index.ram for key in self.replica.store.ram._last_used)
        assert self.index.slots == list(map(SlotSummary.of, state.slots.slots))

    @invariant()
    def exactly_the_chains_of_slots_are_leased(self):
        state = self.replica.state
        leased, chains = set(state.leases._other_ends), [s.chain for s in state.slots.slots]
        assert leased >= set().union(*chains)
        assert leased == set().union(*chains) or state.layout.stateful  # State is leased too.

    @invariant()
    def no_tail_outlives_its_head(self):
        replica = self.replica
        for chain in map(replica.hasher.hash, self.conversations):
            on_device = [block in replica.pool.by_hash for block in chain]
            in_ram = [key in replica.store.ram for key in replica.state.planner.keys(chain)]
            for held in on_device, in_ram:
                assert held == sorted(held, reverse=True)

    def teardown(self):
        if not hasattr(self, "replica"):
            return
        self.replica.copies_at_once = True
        self.replica.drain()
        self.replica.copy()
        assert len(self.replica.store.frames.references) == len(self.replica.store.ram)
        assert not any(pool.num_in_use for pool in [self.replica.pool, *self.pools])
        assert not any(slot.num_requests for slot in self.replica.state.slots.slots)
        for request_id, answer in self.expected.items():
            output = self.replica.outputs[request_id]
            assert output == (answer[: len(output)] if request_id in self.aborted else answer)


TestReplicaMachine = ReplicaMachine.TestCase
TestReplicaMachine.settings = settings(max_examples=250, stateful_step_count=40)
