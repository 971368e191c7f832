"""Where the state of windowed and recurrent layers is kept, when there is not room for all."""

import pytest

from cache.groups import KVGroup, KVLayout
from deployments.engines.scheduling.state_cache import count_pages
from tests.toy import ToyReplica, expected_output, letters

KINDS = {"recurrent": {"is_recurrent": True}, "windowed": {"window": 17}}


@pytest.fixture(params=KINDS)
def replica(request):
    """A block is a letter, a chunk is two, and a point's state is one page."""
    options = {"chunk_size": 32, "max_batch_tokens": 32, "state_pages": (10,)}
    return ToyReplica(256, **options, **KINDS[request.param])


def points_with_state(replica, prompt):
    hashes, resume_point = replica.hasher.hash(prompt), replica.scheduler.states.resume_point
    return [point for point in range(1, len(hashes) + 1) if resume_point(hashes, point) == point]


def test_the_state_of_a_long_prompt_thins_out_evenly(replica):
    replica.run(prompt := [*range(64 * 16), 1])
    points = points_with_state(replica, prompt)
    assert {16, 32, 48, 63, 64} <= set(points)
    assert not any(point % 4 for point in points if point < 56)


def test_state_is_kept_where_prompts_part(replica):
    replica.run(letters("abcde" + "f" * 40))
    assert replica.run(letters("abcde" + "g" * 40)) < 5 * 16
    assert replica.run(letters("abcde" + "h" * 40)) == 5 * 16


def test_prompts_that_come_together_compute_their_common_start_once(replica):
    ids = [replica.add(letters("abcde" + end * 3)) for end in "xyz"]
    replica.drain()
    assert [sum(replica.starts[each].found.values()) for each in ids] == [0, 80, 80]


def test_state_is_kept_where_a_client_marks_its_prompt(replica):
    replica.found(letters("abcde" + "f" * 40), marks=[(300, 5 * 16 + 3)])
    assert replica.run(letters("abcdeg")) == 5 * 16


def test_a_leased_conversation_outlives_the_state_that_long_prompts_leave(replica):
    prompt = letters("abc")
    replica.run(prompt, 40)
    for letter in "xy":
        replica.run(letters(letter * 60))
    assert replica.run([*prompt, *expected_output(prompt, 40), 9]) == 80


def test_one_long_step_leaves_most_of_a_pool_alone():
    replica = ToyReplica(
        256, chunk_size=32, max_batch_tokens=4096, is_recurrent=True, state_pages=(16,)
    )
    prompts = [[*letters(letter), 1] for letter in "abcdefgh"]
    for prompt in [*prompts, letters("x" * 100)]:
        replica.run(prompt)
    assert sum(bool(points_with_state(replica, prompt)) for prompt in prompts) >= 4


@pytest.mark.parametrize("kind", KINDS)
def test_the_tiers_get_the_state_at_the_last_chunk_of_a_long_answer(kind):
    replica = ToyReplica(64, chunk_size=32, ram_chunks=40, state_pages=(5,), **KINDS[kind])
    prompt = letters("a")
    replica.run(prompt, 200)
    replica.scheduler.clear()
    assert replica.found([*prompt, *expected_output(prompt, 200)]) == {"ram": 192}


def test_a_model_with_state_does_not_speculate():
    replica = ToyReplica(speculation=True, is_recurrent=True)
    replica.run([0, 1, 2, 3, 4] * 9, 100)
    assert replica.scheduler.stats.accepted_drafts == replica.scheduler.stats.rejected_drafts == 0


@pytest.mark.parametrize(
    ("group", "num_blocks", "expected"),
    [
        (KVGroup("recurrent", 16, 0, 100), 10_000, 100),  # as many bytes as the full layers
        (KVGroup("recurrent", 16, 0, 100), 100, 24),  # four conversations
        (KVGroup("recurrent", 16, 0, 2**27), 100, 6),  # one, since more would not be cheap
        (KVGroup("recurrent", 16, 0, 1), 10_000, 300),  # all 50
        (KVGroup("window", 16, 512, 5), 100, 100),  # No more tokens than the full layers have.
    ],
)
def test_the_size_of_a_pool(group, num_blocks, expected):
    assert count_pages(KVLayout(16, (KVGroup("full", 16, 0, 1), group)), num_blocks, 50) == (
        expected,
    )
