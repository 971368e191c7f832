"""Our policy: the seconds that a placement adds, to this request and to all the others."""

from bisect import bisect_right
from collections.abc import Sequence
from statistics import median_high

from cache.profile import Profile, median_profile
from cache.rates import Rates
from router.history import Fork
from router.index import Match, ReplicaIndex
from router.policy import Policy, Situation

UNCACHED_WEIGHT = 4  # Computing a token also delays the requests that come while it runs.
COPY_COST = 0.5  # the cache space that a second copy of a token takes, against computing it
OVERTAKEN = 0.05  # queued work of a longer prompt, which goes first only if it has waited long
STALL = 0.05  # of a prefill, for each request whose tokens it slows down
LONG_PROMPT = 1.6  # times the mean work. A prompt with less than that prefers a busy replica.
LEASE_COST = 40  # tokens' worth, to a new conversation, for each one there that may be back
ADAPTER_BYTES_PER_S = 150e6  # about what a replica reads, checks and converts
_UNLIKE = 2  # Equal replicas measure speeds nearly this far apart, just from different prompts.
_MAX_LEAD = 16  # Only so many more leases count, or a new replica would get every conversation.
# With agents, a new token pays for its place in the cache, in multiples of computing it.
SPACE = 2  # if warm conversations fill the cache, and less if they fill less
DISPLACED = 10  # if it pushes out a warm conversation's token
PACK = 16  # overdue requests that queue on one replica, before another is given up to them


class Warmslot(Policy):
    def __init__(self, overtakes: bool = True) -> None:
        """`overtakes` says whether a short prompt can pass a long one that has begun."""
        self._overtaken = OVERTAKEN if overtakes else 1.0

    def costs(self, situation: Situation) -> Sequence[float]:
        pricing = _Pricing(situation, self._overtaken)
        return [pricing.cost(replica, match) for replica, match in situation.matches]


class _Pricing:
    def __init__(self, situation: Situation, overtaken: float) -> None:
        self._situation = situation
        # An agent waits for its whole answer, which a longer prompt slows even if it is overtaken.
        self._overtaken = 1 if situation.traffic.has_agents else overtaken
        self._length, self._block_size = situation.prompt.num_tokens, situation.block_size
        replicas, ancestry = [replica for replica, _ in situation.matches], situation.ancestry
        measured = [replica.rates for replica in replicas if replica.rates.prefill] or [Rates()]
        self._typical = median_profile(rates.steps for rates in measured)
        self._typical_compute = median_high(rates.compute for rates in measured)
        self._is_typical_settled = 2 * sum(rates.is_settled for rates in measured) > len(measured)
        self._crowd = 1.5 * sum(replica.num_requests for replica in replicas) / len(replicas)
        self._begins = bool(ancestry.forks) and ancestry.num_seen == ancestry.num_common
        self._fewest_leases = min(replica.num_leases for replica in replicas)
        forks = list(ancestry.forks)
        # Prompts with the same whole blocks can still differ in their last few tokens.
        if ancestry.num_seen == len(situation.prompt.hashes):
            forks.append(Fork(ancestry.num_seen, ancestry.num_ended_here))
        # From the end of the prompt backwards: each stretch, and how many share it.
        self._ends = [fork.num_blocks for fork in forks]
        self._stretches = [(self._length, 1, 0.0)]
        for fork in reversed(forks):
            end, sharers, after = self._stretches[-1]
            start = fork.num_blocks * self._block_size
            # Two branches may be one chat and its edit, so they do not yet show any sharing.
            more = max(sharers, fork.num_branches - 1)
            self._stretches.append((start, more, after + (end - start) / sharers))

    def cost(self, replica: ReplicaIndex, match: Match) -> float:
        profile = replica.rates.steps if self._stands_out(replica.rates) else self._typical
        copying, start = self._copying(replica, match, profile)
        position = start * self._block_size
        work = profile.prefill_seconds(position, self._length)
        if self._situation.prompt.yield_s:
            return self._overdue(replica, profile, work)
        own = work * self._tokens_from(start) / max(1, self._length - position)
        return (
            copying
            + UNCACHED_WEIGHT * own
            + self._queueing(replica, match, profile, work)
            + self._sharing_steps(replica, profile, own)
            + self._space(replica, match, profile)
            + self._loading(replica)
        )

    def _loading(self, replica: ReplicaIndex) -> float:
        """Loading an adapter takes time, and may push out one that must then be loaded again."""
        prompt = self._situation.prompt
        if not prompt.adapter or replica.has_adapter(prompt.adapter):
            return 0
        return 2 * prompt.adapter_bytes / ADAPTER_BYTES_PER_S

    def _stands_out(self, rates: Rates) -> bool:
        """Say whether a replica's profile and its latest steps agree that its speed is its own.

        Either alone misleads: a fit to short prompts only guesses at long ones, and long prompts
        make the latest steps slow. A replica that is taken for slow gets no work to correct that.
        """
        if not (rates.prefill and rates.is_settled and self._is_typical_settled):
            return False
        fitted = rates.steps.typical_step_s / self._typical.typical_step_s
        latest = rates.compute / self._typical_compute
        return min(fitted, latest) >= _UNLIKE or max(fitted, latest) <= 1 / _UNLIKE

    def _copying(self, replica: ReplicaIndex, match: Match, profile: Profile) -> tuple[float, int]:
        """Return the cost of what comes from tiers and peers, and the block at which that ends."""
        rates, planner = replica.rates, replica.planner
        has_state, num_pullable = bool(planner.layout.stateful), self._situation.num_pullable
        if has_state and not replica.would_pull(match, num_pullable):
            num_pullable = 0  # The checkpoint costs more than the pull would save.
        copying, checkpoint, start = 0.0, 0.0, match.expected
        for stop, seconds in (
            (match.with_ram, rates.ram),
            (match.with_disk, rates.disk),
            (num_pullable, rates.peer + COPY_COST * profile.token_s),
        ):
            if stop > start and seconds < rates.compute:
                copying += seconds * (self._tokens_from(start) - self._tokens_from(stop))
                if has_state:  # Only the last checkpoint is copied.
                    checkpoint = seconds * planner.count_parts(stop) * planner.chunk_size
                start = stop
        return copying + checkpoint, start

    def _queueing(
        self, replica: ReplicaIndex, match: Match, profile: Profile, work: float
    ) -> float:
        own_team = replica.load.gated.get(self._situation.prompt.team, ())
        queue = _seconds(replica.queue + own_team, profile)
        queue += sorted(_seconds(replica.deferred, profile))[:1]  # The others will let it pass.
        # Of two prefills, the shorter goes first and delays the longer.
        contention, total = sum([other if other < work else work for other in queue]), sum(queue)
        # Work on the prompt's own prefix is no reason to leave: it would be waited for anywhere.
        size = self._block_size
        own_prefix = profile.prefill_seconds(match.confirmed * size, match.expected * size)
        return max(0, contention + self._overtaken * (total - contention) - own_prefix)

    def _sharing_steps(self, replica: ReplicaIndex, profile: Profile, work: float) -> float:
        """Each step of its answer carries the others' tokens and contexts, and theirs carry its."""
        situation, deferred = self._situation, replica.deferred
        num_others = replica.num_requests - len(deferred)
        context = replica.context_tokens - sum(each.stop for each in deferred)
        reading = profile.read_s * (context + num_others * self._length)
        decoding = situation.traffic.output_tokens * (reading + profile.token_s * num_others / 2)
        if situation.traffic.has_agents:
            return decoding + work * num_others
        # A long prompt should go where it slows few answers down. A short one leaves such places
        # to the long ones, but never at the price of a hot spot.
        leaving = LONG_PROMPT * situation.traffic.prefill_s * min(num_others, self._crowd)
        return decoding + STALL * (work * num_others - leaving)

    def _space(self, replica: ReplicaIndex, match: Match, profile: Profile) -> float:
        if not self._situation.traffic.has_agents:
            lead = min(replica.num_leases - self._fewest_leases, _MAX_LEAD)
            return self._begins * lead * LEASE_COST * profile.token_s
        num_blocks, room = len(self._situation.prompt.hashes), _room_before_deferred(replica)
        num_new = num_blocks - match.count_usable(replica.rates)
        taken = SPACE * num_new * (1 - room / replica.capacity)
        displaced = DISPLACED * min(num_new, max(0, num_new - room))
        return (taken + displaced) * profile.prefill_seconds(0, self._length) / max(1, num_blocks)

    def _overdue(self, replica: ReplicaIndex, profile: Profile, work: float) -> float:
        """Requests that could not be held any longer share few replicas, so the rest stay warm."""
        if deferred := _seconds(replica.deferred, profile):
            return sum(min(other, work) for other in deferred)
        longest_wait = min(PACK * work, self._situation.prompt.yield_s)
        return longest_wait * (1 - replica.room / replica.capacity / 2)

    def _tokens_from(self, start: int) -> float:
        """Count the tokens from a block on, a popular prefix divided among those who share it."""
        end, sharers, after = self._stretches[len(self._ends) - bisect_right(self._ends, start)]
        return after + (end - start * self._block_size) / sharers


def _room_before_deferred(replica: ReplicaIndex) -> int:
    return replica.room + sum(each.stop for each in replica.deferred) // replica.planner.block_size


def _seconds(prompts: Sequence[range], profile: Profile) -> list[float]:
    return [profile.prefill_seconds(each.start, each.stop) for each in prompts]
