import gzip
import json

import pytest

from cache.hashing import count_shared
from deployments.config import Settings
from deployments.replay.readers import DEFAULT_MODEL, TraceError, read_dialogues, read_trace
from tests.resources import public_data


def request(timestamp=0, length=1100, ids=(1, 2, 3), **more):
    row = {"timestamp": timestamp, "input_length": length, "output_length": 7, "hash_ids": ids}
    return row | more


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def save(tmp_path):
    def save(content, name="trace.jsonl"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


ROWS = [request(0), request(1500, 1024, [1, 9])]


def test_mooncake_rows_lose_their_partial_block_and_share_their_prefix(save):
    trace = read_trace(save(lines(*ROWS)))
    first, second = trace.requests
    assert trace.block_size == 512
    assert (second.time_s, first.num_tokens, first.num_output) == (1.5, 1100, 7)
    assert [len(block) for block in first.hashes] == [16, 16]
    assert count_shared(first.hashes, second.hashes) == 1


def test_an_id_after_another_prefix_is_another_block(save):
    first, second = read_trace(save(lines(request(), request(ids=[5, 2, 3])))).requests
    assert not set(first.hashes) & set(second.hashes)


@pytest.mark.parametrize(
    "content",
    [
        lines(*ROWS).replace("\n", "\r\n\r\n"),
        lines(*ROWS).rstrip(),
        lines(*ROWS).encode("utf-8-sig"),
        lines(*ROWS).encode("utf-16"),
        lines(*ROWS).encode("utf-16-be"),
        gzip.compress(lines(*ROWS).encode(), mtime=0),
        lines(*ROWS).upper(),
        lines(*ROWS).replace("hash_ids", "hashIds"),
        lines(*reversed(ROWS)),
        json.dumps(ROWS, indent=2),
        lines(*ROWS).replace("9]", "9.0]"),
    ],
    ids=range(11),
)
def test_how_a_file_was_saved_makes_no_difference(save, content):
    assert read_trace(save(content, "other")) == read_trace(save(lines(*ROWS)))


def test_zero_lengths_count_as_one_token(save):
    [empty] = read_trace(save(lines(request(0, 0, [], output_length=0)))).requests
    assert (empty.num_tokens, empty.num_output, empty.hashes) == (1, 1, [])


@pytest.mark.parametrize("block_size", [4, 8])
def test_a_recorded_answer_is_the_start_of_the_next_prompt(save, tmp_path, block_size):
    now = 1_700_000_000_000
    save(lines(request(now + 2000, 17, list("abcd"), block_size=4)), "a.jsonl")
    save(lines(request(now, 13, list("abc"), block_size=4, answer_ids=["d"])), "b.jsonl")
    first, second = read_trace(tmp_path, block_size=block_size).requests
    assert (first.time_s, second.time_s) == (0, pytest.approx(2))
    assert len(first.answer_hashes) == 1
    assert [*first.hashes, *first.answer_hashes] == second.hashes


def test_a_last_line_cut_anywhere_is_skipped_with_a_notice(save, caplog):
    last = json.dumps(request(2.5, ids=["ab", "cd"]))
    for end in range(1, len(last)):
        caplog.clear()
        assert len(read_trace(save(lines(*ROWS) + last[:end])).requests) == 2
        assert "line 3" in caplog.text


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ('{"timestamp": 3,\n', "not valid JSON"),
        ("oops\n", "not valid JSON"),
        ("7\n", "expected a JSON object"),
        ('{"timestamp": 3}\n', "input_length: Field required"),
        (lines(request(length=-1)), "input_length"),
        (lines(request(float("nan"))), "timestamp"),
        (lines(request(ids=[[1], 2])), "hash_ids"),
        (lines(request(ids=[1])), "1 hash_ids do not fit 1100 tokens"),
        (lines(request(block_size=400)), "block_size is 400"),
    ],
)
def test_a_bad_row_is_reported_with_its_file_and_line(save, bad, reason):
    with pytest.raises(TraceError, match=rf"trace\.jsonl, line 3: {reason}"):
        read_trace(save(lines(request()) + "\n" + bad + lines(request())))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("\n", "no requests"),
        ('{"requests": []}', "no requests"),
        ('{"requests": [{"t": 0, "in"', "not valid JSON"),
        ('{"requests": [{"t": 0}]}', r"requests\[0\]: A request needs"),
        ('{"prompt": "hi"}', "unknown format"),
        (lines(*ROWS) + "{oops", "line 3: not valid JSON"),
        (b"\x1f\x8b\x08", "gzip"),
        (b'{"a": "\xe9"}', "save it as UTF-8"),
    ],
)
def test_an_unusable_file_is_refused(save, content, reason):
    with pytest.raises(TraceError, match=reason):
        read_trace(save(content))


def test_a_missing_file_an_empty_folder_and_an_odd_block_size_are_refused(save, tmp_path):
    with pytest.raises(TraceError, match="No such file"):
        read_trace(tmp_path / "missing")
    with pytest.raises(TraceError, match="the folder has no"):
        read_trace(tmp_path)
    with pytest.raises(TraceError, match="multiple of the trace's own, 512"):
        read_trace(save(lines(*ROWS)), block_size=768)


def test_claude_code_files_are_staggered_and_share_no_blocks(save, tmp_path):
    def call(t, num_ids):
        return {"t": t, "in": 64 * num_ids + 5, "out": 3, "hash_ids": list(range(num_ids))}

    subagent = {"t": 20, "type": "subagent", "requests": [call(5, 8)]}
    for name in ("a.json", "b.JSON"):
        save(json.dumps({"block_size": 64, "requests": [call(0, 9), subagent, call(22, 17)]}), name)
    save("Apache", "LICENSE")
    trace = read_trace(tmp_path)
    assert trace.block_size == 512
    assert [r.time_s for r in trace.requests] == [0, 22, 25, 300, 322, 325]
    assert [len(r.hashes) for r in trace.requests[:3]] == [1, 2, 1]
    assert len({r.hashes[0] for r in trace.requests}) == 2
    assert len(read_trace(tmp_path / "a.json", block_size=64).requests[0].hashes) == 9


def test_each_assistant_turn_is_a_request_that_extends_the_one_before(save, model_dir):
    call = {"id": "1", "function": {"name": "look_up", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "What is the weather like?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
        {"role": "assistant", "content": "one two three"},
        {"role": "user", "content": "Thanks"},
    ]
    path = save(lines({"messages": messages}, {"messages": messages[:1]}))
    trace = read_trace(path, model=str(model_dir))
    first, unanswered, second = trace.requests
    assert (trace.block_size, unanswered.time_s, second.time_s) == (16, 1, 10)
    assert (second.num_output, unanswered.num_output) == (4, 128)
    assert unanswered.hashes == first.hashes
    written = [*first.hashes, *first.answer_hashes]
    assert first.answer_hashes and second.hashes[: len(written)] == written


def test_dialogues_are_tidied_and_checked(save):
    tools = [{"type": "function", "function": {"name": "f"}}]
    row = {"Messages": [{"Role": "User", "Content": "hi"}], "tools": tools, "id": 3}
    tidy = {"messages": [{"role": "user", "content": "hi"}], "tools": tools}
    assert read_dialogues(save(lines(row))) == [tidy]
    with pytest.raises(TraceError, match=r"line 2: messages\[0\]\.role"):
        read_dialogues(save(lines(row, {"messages": [{"role": "robot"}]})))


def test_the_default_model_is_the_servers():
    assert Settings().model == DEFAULT_MODEL


def test_the_public_traces_are_read_whole():
    assert len(read_trace(public_data("mooncake/conversation.jsonl")).requests) == 5719
    assert len(read_trace(public_data("claude-code")).requests) == 1361
    assert len(read_dialogues(public_data("tau-bench/airline.jsonl"))) == 98
