import pytest

from deployments.protocol import EngineError
from tests.toy import ToyReplica, expected_output, letters


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (32, 16), (33, 32)])
def test_the_last_token_is_always_computed(length, cached):
    replica = ToyReplica()
    assert [replica.run(range(length), 3) for _ in range(2)] == [0, cached]


def test_generated_tokens_are_cached():
    replica, prompt = ToyReplica(), letters("A")
    replica.run(prompt, 40)
    assert replica.run(prompt + expected_output(prompt, 40)) == 48


def test_the_same_blocks_after_another_prefix_are_not_reused():
    replica = ToyReplica()
    replica.run(letters("XSSS"))
    assert replica.run(letters("YSSS")) == 0


def test_a_shorter_prompt_erases_nothing():
    replica = ToyReplica()
    assert [replica.run(letters(word)) for word in ("ABCD", "AB", "ABCDE")] == [0, 16, 64]


@pytest.mark.parametrize(("slots", "cached"), [(8, 64), (0, 0)])
def test_a_lease_carries_a_conversation_through_a_flood(slots, cached):
    replica = ToyReplica(num_blocks=16, slots=slots)
    for word in ("ABC", "ABCD", "AB", *(letter * 4 for letter in "abcdefghijkl")):
        replica.run(letters(word))
    assert replica.run(letters("ABCDE")) == cached


def test_a_lease_never_makes_an_allocation_fail():
    replica = ToyReplica(num_blocks=4)
    assert [replica.run(letters(word)) for word in ("ABC", "ABCD", "WXYZ")] == [0, 48, 0]


@pytest.mark.parametrize("static", [False, True])
def test_requests_with_one_new_prefix_compute_it_once(static):
    replica = ToyReplica(max_batch_tokens=40, static_batching=static)
    for tail in "abcd":
        replica.add(letters("PPPPPP" + tail))
    replica.drain()
    assert replica.num_computed == (6 + 4) * 16


def test_queued_work_counts_a_coming_prefix_once():
    replica = ToyReplica(max_batch_tokens=16)
    for tail in "abcd":
        replica.add(letters("PPPPPP" + tail))
    replica.step()
    assert replica.scheduler.load().queued_tokens == (5 + 4) * 16


def test_a_long_prefill_shares_the_budget_with_a_stream():
    replica = ToyReplica(max_batch_tokens=32)
    replica.add([1, 2], 20)
    replica.step()
    replica.add(range(100))
    steps = [[len(span.tokens) for span in replica.step().spans] for _ in range(5)]
    assert steps == [[1, 31], [1, 31], [1, 31], [1, 7], [1]]


@pytest.mark.parametrize(("static", "sizes"), [(False, [2, 1, 1, 0]), (True, [1, 1, 1, 1])])
def test_static_batching_admits_only_into_an_empty_batch(static, sizes):
    replica = ToyReplica(static_batching=static)
    replica.add([1], 4)
    replica.step()
    replica.add([2], 1)
    assert [len(replica.step().spans) for _ in range(4)] == sizes


def test_preempted_requests_finish_with_the_same_tokens():
    replica = ToyReplica(num_blocks=6)
    prompts = {replica.add(letters(letter), 60): letters(letter) for letter in "ABC"}
    replica.drain()
    assert replica.scheduler.stats.preemptions > 0
    for request_id, prompt in prompts.items():
        assert replica.outputs[request_id] == expected_output(prompt, 60)
        assert replica.starts[request_id].cached_tokens == 0


def test_a_large_request_is_not_starved_by_small_ones():
    replica = ToyReplica(num_blocks=8)
    replica.add([0], 5)
    large = replica.add(letters("ABCDEFGH"))
    for token in range(300):
        replica.add([token], 5)
        replica.step()
    assert replica.outputs[large]


def test_a_short_prompt_overtakes_a_long_one():
    replica = ToyReplica(max_batch_tokens=32)
    long = replica.add(range(500))
    replica.step()
    short = replica.add([7] * 10)
    assert [span.request.id for span in replica.step().spans] == [short, long]


def test_a_request_that_can_never_fit_is_refused():
    replica = ToyReplica(num_blocks=2)
    with pytest.raises(EngineError, match="32 tokens"):
        replica.add(letters("AB"), 2)
    assert replica.run(letters("AB"), 1) == 0


def test_a_stop_token_ends_the_answer():
    replica, answer = ToyReplica(), expected_output([1], 30)
    request_id = replica.add([1], 30, stop_tokens=frozenset({answer[5]}))
    replica.drain()
    assert replica.outputs[request_id] == answer[: answer.index(answer[5]) + 1]


def test_requests_with_one_prefix_share_a_static_batch():
    replica = ToyReplica(static_batching=True)
    for tail in "abc":
        replica.add(letters("PP" + tail), 5)
    assert [len(replica.step().spans) for _ in range(3)] == [1, 3, 3]


def test_work_redone_after_a_preemption_is_counted_apart():
    replica = ToyReplica(num_blocks=6)
    for letter in "ABC":
        replica.add(letters(letter), 60)
    replica.drain()
    assert replica.scheduler.stats.recomputed_tokens == replica.num_computed - 3 * (16 + 59) > 0
    assert [start.missed for start in replica.starts.values()] == [{"partial": 16}] * 3


def test_priority_orders_the_queue_but_starves_nobody():
    replica = ToyReplica(max_running=1)
    ids = [replica.add([token], priority=priority) for token, priority in enumerate([10**9, 0, -1])]
    assert [replica.step().spans[0].request.id for _ in range(2)] == [ids[2], ids[1]]
    replica.now += 121
    replica.add([9], priority=-(10**9))
    assert replica.step().spans[0].request.id == ids[0]
