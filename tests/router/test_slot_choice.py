import pytest

from cache.hashing import BlockHasher
from cache.slots import Slot, SlotSummary
from router.slot_choice import SlotChooser
from tests.router.cluster import ToyCluster
from tests.toy import letters


def choices(cluster, *words):
    slots = [cluster.run(letters(word))[1] for word in words]
    return [(slot.number, slot.reason) for slot in slots]


@pytest.mark.parametrize("later", ["ABCDEF", "ABCD", "AB", "ABCxyz"])
def test_a_continued_contained_or_retouched_prompt_keeps_its_slot(later):
    assert choices(ToyCluster(1), "ABCD", later) == [(0, "free"), (0, "continued")]


@pytest.mark.parametrize(
    ("threshold", "slots", "choice"),
    [(0.5, 2, (0, "similar")), (0.8, 2, (1, "free")), (1.0, 2, (1, "free")), (0.8, 1, (0, "lru"))],
)
def test_below_the_threshold_a_free_slot_or_the_oldest_is_taken(threshold, slots, choice):
    assert choices(ToyCluster(1, threshold, slots=slots), "ABCDEF", "ABCxyz")[1] == choice


def test_a_contained_prompt_renews_the_lease_without_shortening_it():
    cluster = ToyCluster(1)
    choices(cluster, "ABCD")
    [before, *_] = cluster.router.replicas["0"].slots
    choices(cluster, "AB")
    [after, *_] = cluster.router.replicas["0"].slots
    assert after.keys == before.keys
    assert after.lease_end > before.lease_end


def test_two_chats_under_one_system_prompt_end_up_with_a_slot_each():
    cluster = ToyCluster(1, slots=2)
    results = [
        cluster.run(letters("S" * 30 + chat * 2 * turn)) for turn in range(1, 5) for chat in "ab"
    ]
    assert [slot.reason for _, slot, _ in results[4:]] == ["continued"] * 4
    assert [slot.number for _, slot, _ in results[4:]] in ([0, 1, 0, 1], [1, 0, 1, 0])
    assert [cached // 16 for _, _, cached in results[2:]] == [32, 32, 34, 34, 36, 36]


def test_slots_that_were_never_reused_are_displaced_first():
    taken = choices(ToyCluster(1, slots=2), "AB", "ABC", "xx", "yy", "zz")
    assert taken[2:] == [(1, "free"), (1, "lru"), (1, "lru")]


def test_an_expired_slot_is_free():
    cluster = ToyCluster(1, slots=1)
    choices(cluster, "AB")
    cluster.drain(seconds=10_000)
    assert choices(cluster, "xy") == [(0, "free")]


def test_requests_with_one_prefix_share_a_busy_slot_and_a_stranger_runs_without_one():
    cluster = ToyCluster(1, slots=1)
    accepted = [cluster.send(letters(word))[1] for word in ("ABC", "ABC", "xyz")]
    assert [active.slot.reason for active in accepted] == ["free", "continued", "none"]
    assert len(cluster.replicas["0"].step().spans) == 2


def test_the_replica_corrects_a_proposal_that_was_overtaken():
    cluster = ToyCluster(1)
    assert [cluster.send(letters(word))[1].slot.number for word in ("AB", "CD", "EF")] == [0, 1, 2]


@pytest.mark.parametrize("block_size", [1, 4, 16])
@pytest.mark.parametrize(
    ("num_kept", "num_new", "reason"),
    [
        (20_300, 500, "continued"),
        (19_984, 500, "continued"),
        (19_950, 500, "similar"),
        (12_345, 0, "continued"),
        (15_000, 5000, "similar"),
        (6000, 14_000, "free"),
        (1000, 500, "free"),
    ],
)
def test_a_summary_gives_the_choice_that_the_whole_chain_does(
    block_size, num_kept, num_new, reason
):
    hasher, chooser = BlockHasher(block_size), SlotChooser(block_size, 0.5)
    slot = Slot(0, hasher.hash(range(20_300)), 20_000 // block_size, lease_end=1)
    prompt = hasher.hash([*range(num_kept), *[7] * num_new])
    summary = SlotSummary.of(slot)
    assert len(summary.keys) < 300
    for each in slot, summary:
        assert chooser.choose([each, Slot(1)], prompt, 1000 // block_size, 0).reason == reason
