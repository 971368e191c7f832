import sys

from cache.events import Stored
from deployments.engines.scheduling.speculation.drafts import Drafter
from deployments.engines.scheduling.speculation.suffixes import RecentOutputs, SuffixIndex
from tests.toy import ToyReplica, expected_output


def occurrences(text):
    index = SuffixIndex()
    index.extend(list(text.encode()))
    return index.find(index.text)


def test_a_tree_branches_where_the_text_did_and_the_commoner_branch_comes_first():
    draft = Drafter().draft(occurrences("1 cat.2 car!3 car!4 ca"), 0.01, 4, 2)
    assert (bytes(draft.tokens), draft.parents) == (b"rt!.", [0, 0, 1, 2])


def test_drafts_shrink_to_nothing_when_they_fail_and_return_when_guesses_come_true():
    drafter, found = Drafter(), occurrences("abcdefgh abcde")
    sizes = []
    for outcome in b"?f":
        for _ in range(200):
            drafter.learn(draft := drafter.draft(found, 0.3, 1, 1), 0, [outcome])
        sizes.append(len(draft.tokens))
    assert sizes == [0, 1]


def test_recent_outputs_are_bounded():
    recent = RecentOutputs(capacity=100)
    for number in range(100):
        recent.add("", [number, 1000, 1001, 1002])
    assert [bool(recent.find("", [number, 1000])) for number in (0, 50, 90)] == [False, False, True]


def test_an_answer_is_drafted_from_recent_ones_but_never_across_a_salt():
    def second_answer(salt, forget=False):
        replica = ToyReplica(speculation=True)
        replica.found([7, 8, 9], 12, salt="a")
        if forget:
            replica.scheduler.clear()
        replica.found([7, 8, 9], 12, salt=salt)
        return replica.scheduler.stats

    assert second_answer("b") == second_answer("a", forget=True)
    assert second_answer("a").accepted_drafts > second_answer("b").accepted_drafts + 4


def test_rejected_drafts_reach_no_hash_event_or_chunk():
    replica = ToyReplica(128, 2, chunk_size=4, ram_chunks=100, speculation=True)
    prompt = expected_output([3], 60)
    replica.run(prompt, 150)
    assert replica.scheduler.stats.rejected_drafts > 0
    chain = replica.hasher.hash(prompt + expected_output(prompt, 149))
    for tier, expected in [("device", chain), ("ram", chain[1::2])]:
        events = [e for e in replica.state.log.since(0) if isinstance(e, Stored) and e.tier == tier]
        assert [block for event in events for block in event.hashes] == expected
    replica.pool.evict(128)
    assert replica.found(prompt + expected_output(prompt, 145), 5) == {"ram": 204}


def test_the_python_that_drafting_runs_does_not_grow_with_the_prompt():
    def count_lines(length):
        lines, index, prompt = [], SuffixIndex(), [*range(length), 5, 6]

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        sys.settrace(trace)
        index.extend(prompt)
        found = index.find(index.text)
        sys.settrace(None)
        assert [index.text[occurrence.next] for occurrence in found] == [7]
        return len(lines)

    assert count_lines(100_000) == count_lines(100)
