from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.api.chat.markup import CallFormat, Thinking
from deployments.api.chat.parser import Content, ReplyParser, ToolCall
from tests.deployments.api.chat.models import TAGS, hermes, read

NAMES = ("weather", "now")
OSLO = ("weather", '{"city": "Oslo"}')
CALL = hermes("weather", {"city": "Oslo"})
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'
TRICKY = '{"city": "</tool_call> \\" } \\\\"}'
LLAMA = {"call_format": CallFormat.LLAMA}


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, CALL, ("", "", [OSLO])),
        ({}, f"Hm.\n{CALL}\n{hermes('now', {})}\n", ("", "Hm.", [OSLO, ("now", "{}")])),
        ({}, CALL.removesuffix("</tool_call>"), ("", "", [OSLO])),
        ({}, CALL.replace(OSLO[1], TRICKY), ("", "", [("weather", TRICKY)])),
        ({}, f"<tool_call>{{ {CALL}", ("", "<tool_call>{", [OSLO])),
        ({}, '<tool_call>{"arguments":"{}","name":"now"}</tool_call>', ("", "", [("now", "{}")])),
        ({"parallel": False}, f"{CALL}\n{CALL}", ("", "", [OSLO])),
        (LLAMA, f"<|python_tag|>{BARE}; {BARE}", ("", "", [OSLO, OSLO])),
        (LLAMA | {"forced": True}, BARE, ("", "", [OSLO])),
        ({"forced": True}, f"{CALL}\n{CALL}", ("", "", [OSLO, OSLO])),
        ({"forced": True}, CALL[:-4], ("", "", [OSLO])),
        ({"forced": True}, CALL[: CALL.index("lo")], ("", "", [("weather", '{"city": "Os')])),
        ({"thinking": Thinking.OPTIONAL}, "<think>\na < b\n</think>\n\nSo", ("a < b", "So", [])),
        ({"thinking": Thinking.OPTIONAL}, " So <think>", ("", " So <think>", [])),
        ({"thinking": Thinking.OPEN}, f"{CALL}</think>{CALL}", (CALL, "", [OSLO])),
        ({"thinking": Thinking.OPEN}, "cut </thi", ("cut </thi", "", [])),
    ],
)
def test_a_reply_is_split_into_its_parts(options, text, expected):
    assert read(ReplyParser(NAMES, **options), [text]) == expected
    assert read(ReplyParser(NAMES, **options), text) == expected


@pytest.mark.parametrize("call_format", CallFormat)
@pytest.mark.parametrize(
    "text",
    [
        " a < b <tool_ca",
        "words \n",
        hermes("unknown", {}),
        hermes(["now"], {}),
        hermes("now", [1]),
        hermes("now", {"a": float("nan")}),
        hermes("now", {"a": "\ud800"}),
        CALL[:30],
        CALL.replace('"Oslo"', "Oslo"),
        CALL.replace("</tool_call>", "and so"),
        '{"name": "Ada", "age": 36}',
        pytest.param("<tool_call>" + '{"a":' * 5000 + "1" + "}" * 5000, id="deep"),
    ],
)
def test_what_is_no_valid_call_stays_content(call_format, text):
    assert read(ReplyParser(NAMES, call_format), text) == ("", text, [])


def test_content_is_not_held_back():
    assert ReplyParser().feed("<tool_call> ") == [Content("<tool_call> ")]
    assert ReplyParser(NAMES).feed("It is <b") == [Content("It is <b")]


def test_forced_arguments_stream_as_they_come():
    parser = ReplyParser(NAMES, forced=True)
    first, _ = parser.feed(CALL[: CALL.index("Oslo")])
    assert first.name == "weather"
    assert parser.feed("Os") == [ToolCall(0, None, None, "Os")]


PARTS = [*TAGS, CALL, CALL[:44], BARE, "<|python_tag|>", *' \n<{}";\\a', "</t"]


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(PARTS), max_size=10).map("".join),
    st.sets(st.integers(0, 300), max_size=20),
    st.tuples(
        st.sampled_from([(), NAMES]),
        st.sampled_from(CallFormat),
        st.sampled_from(Thinking),
        st.booleans(),
    ),
)
def test_any_split_gives_the_same_parts(text, cuts, options):
    whole = read(ReplyParser(*options), [text])
    fragments = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert read(ReplyParser(*options), fragments) == whole
    assert read(ReplyParser(*options), text) == whole
