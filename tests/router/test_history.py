"""The tree of recent prompts says what a plain list of them would."""

from hypothesis import given
from hypothesis import strategies as st

from cache.hashing import BlockHasher, count_shared
from router import history
from router.history import Ancestry, Fork, History, Trail
from router.leasing import Access

HASHER = BlockHasher(1)
PROMPTS = st.lists(st.lists(st.integers(0, 1), max_size=12).map(HASHER.hash), max_size=25)


def new_access(prompt):
    return Access(1, (), len(prompt), len(prompt))


def by_hand(earlier, prompt):
    """`earlier` has each prompt with its access, in order."""
    num_seen = max((count_shared(prompt, other) for other, _ in earlier), default=0)
    if not num_seen:
        return Ancestry(0, [], 0, None)

    def ways_on(length):
        return {p[length] for p, _ in earlier if len(p) > length and p[length - 1] in prompt}

    forks = [Fork(n, len(ways_on(n))) for n in range(1, num_seen + 1) if len(ways_on(n)) > 1]
    num_ended = 0 if ways_on(num_seen) else sum(p == prompt[:num_seen] for p, _ in earlier)
    last = next(access for p, access in reversed(earlier) if prompt[num_seen - 1] in p)
    return Ancestry(num_seen, forks, num_ended, last)


@given(PROMPTS)
def test_it_agrees_with_a_list_even_if_it_hears_only_what_is_new(monkeypatch, prompts):
    monkeypatch.setattr(history, "_STRIDE", 4)
    own, other, earlier = History(), History(), []
    for prompt in prompts:
        expected, trail = by_hand(earlier, prompt), Trail.of(prompt)
        told = trail.beyond(expected.num_seen)
        assert own.look_up(trail) == other.look_up(told) == expected
        assert told.stop - told.start <= len(prompt) - expected.num_seen + 4
        earlier.append((prompt, new_access(prompt)))
        own.record(trail, earlier[-1][1], 0)
        other.record(told, earlier[-1][1], 0)
    for number, (prompt, access) in enumerate(earlier):
        later = [count_shared(prompt, each) for each, _ in earlier[number + 1 :]]
        assert len(prompt) - access.num_unclaimed == 2 * max(later, default=0)  # by both


@given(PROMPTS, st.integers(0, 30))
def test_it_forgets_the_tails_that_were_used_longest_ago(monkeypatch, prompts, horizon):
    monkeypatch.setattr(history, "_STRIDE", 4)
    monkeypatch.setattr(history, "MIN_HORIZON", horizon)
    tree = History()
    for prompt in prompts:
        tree.record(Trail.of(prompt), new_access(prompt), 0)
        found = {block for p in prompts for block in p[: tree.look_up(Trail.of(p)).num_seen]}
        assert len(found) == tree._num_blocks <= horizon  # Nothing is kept that cannot be reached.
        assert len(prompt) > horizon or found >= set(prompt)


def test_the_end_of_a_conversation_whose_start_was_missed_is_ignored():
    tree, prompt = History(), HASHER.hash(range(1000))
    tree.record(Trail.of(prompt).beyond(900), new_access(prompt), 0)
    assert (tree.look_up(Trail.of(prompt).beyond(900)).num_seen, tree._num_blocks) == (0, 0)
