import json
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.api.chat.replies.format import (
    HERMES,
    PLAIN,
    CallFormat,
    ReplyFormat,
    Span,
    Thinking,
)
from deployments.api.chat.replies.markup import NAME
from deployments.api.chat.replies.parser import HELD_CHARS, ReplyParser
from deployments.api.chat.replies.pieces import CallIds, Content, ToolCall, is_short_id
from deployments.api.chat.replies.variants import with_variants
from tests.deployments.api.chat.models import Model, hermes, read
from tests.deployments.api.chat.replies.fuzz import check_any_cut, ingredients
from tests.families import FAMILIES

NAMES = {"weather": {}, "now": {}}
OSLO = ("weather", '{"city": "Oslo"}')
CALL = hermes("weather", {"city": "Oslo"})
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'
TRICKY = '{"city": "</tool_call> \\" } \\\\"}'
BARE_CALLS = CallFormat((f'{{"name": "{NAME}", "parameters": ',), ("}",), parallel=False)
LLAMA = {"form": with_variants(ReplyFormat(BARE_CALLS))}
THINKS = ReplyFormat(HERMES, Span("<think>", "</think>"))
OPTIONAL = {"form": THINKS, "thinking": Thinking.OPTIONAL}
OPEN = {"form": THINKS, "thinking": Thinking.OPEN}
FORCED = {"held_chars": 0}


def parser(form=PLAIN, **options):
    return ReplyParser(form, NAMES, **options)


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, CALL, ("", "", [OSLO])),
        ({}, f"Hm.\n{CALL}\n{hermes('now', {})}\n", ("", "Hm.", [OSLO, ("now", "{}")])),
        ({}, CALL.removesuffix("</tool_call>"), ("", "", [OSLO])),
        ({}, CALL.replace(OSLO[1], TRICKY), ("", "", [("weather", TRICKY)])),
        ({}, f"<tool_call>{{ {CALL}", ("", "<tool_call>{", [OSLO])),
        ({}, '<tool_call>{"arguments":"{}","name":"now"}</tool_call>', ("", "", [("now", "{}")])),
        (FORCED, CALL.replace("}}", '}, "id": 1}'), ("", "", [OSLO])),
        ({"parallel": False}, f"{CALL}\n{CALL}", ("", "", [OSLO])),
        (LLAMA, f"<|python_tag|>{BARE}; {BARE}", ("", "", [OSLO, OSLO])),
        (LLAMA | FORCED, BARE, ("", "", [OSLO])),
        (FORCED, f"{CALL}\n{CALL}", ("", "", [OSLO, OSLO])),
        (FORCED, CALL[:-4], ("", "", [OSLO])),
        (FORCED, CALL[: CALL.index("lo")], ("", "", [("weather", '{"city": "Os')])),
        (OPTIONAL, "<think>\na < b\n</think>\n\nSo", ("a < b", "So", [])),
        (OPTIONAL, " So <think>", ("", " So <think>", [])),
        (OPEN, f"{CALL}</think>{CALL}", (CALL, "", [OSLO])),
        (OPEN, "cut </thi", ("cut </thi", "", [])),
    ],
)
def test_a_reply_is_split_into_its_parts(options, text, expected):
    assert read(parser(**options), [text]) == expected
    assert read(parser(**options), text) == expected


@pytest.mark.parametrize("options", [{}, LLAMA])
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
def test_what_is_no_valid_call_stays_content(options, text):
    assert read(parser(**options), text) == ("", text, [])


def test_content_is_not_held_back():
    assert ReplyParser(PLAIN).feed("<tool_call> ") == [Content("<tool_call> ")]
    assert parser().feed("It is <b") == [Content("It is <b")]


@pytest.mark.parametrize(("options", "begun"), [(FORCED, "Os"), ({}, "o" * HELD_CHARS)])
def test_arguments_stream_as_they_come(options, begun):
    reading = parser(**options)
    first, _ = reading.feed(CALL[: CALL.index("Oslo")] + begun)
    assert first.name == "weather"
    assert reading.feed("lo") == [ToolCall(0, None, None, "lo")]


def test_a_long_call_that_breaks_stays_content_unless_it_has_begun_to_stream():
    arguments = f'{{"city": "{"o" * HELD_CHARS}", "days": '
    text = CALL.replace(OSLO[1], arguments + "many}")
    assert read(parser(held_chars=inf), text) == ("", text, [])
    assert read(parser(), text)[2] == [("weather", arguments)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"""{'a': 'it\'s "\x41"', 'b': [True, None]}""", {"a": 'it\'s "A"', "b": [True, None]}),
        ('{"a": "two\nlines \\d"}', {"a": "two\nlines \\d"}),
        (r'{"a": "\ud83d\ude00", "b": -1.5e3}', {"a": "\U0001f600", "b": -1500}),
    ],
)
def test_arguments_in_pythons_manner_come_out_as_json(written, meant):
    [(_, arguments)] = read(parser(), CALL.replace(OSLO[1], written))[2]
    assert json.loads(arguments) == meant


@pytest.mark.parametrize("start", ["<think>a</think>", "<tool_call>", CALL[: CALL.index('"Oslo')]])
def test_a_run_of_white_space_is_not_scanned_again_and_again(start):
    reading = parser(**OPTIONAL)
    for text in [start, *"\n" * 1000]:
        reading.feed(text)
    assert len(reading._cursor.text) - reading._cursor.at < 100


def test_the_models_own_id_is_kept_only_if_it_is_new_and_fits():
    ids = CallIds(short=True, earlier={"earlier00"})
    assert ids.next("abcdefg01") == "abcdefg01"
    for written in ("abcdefg01", "earlier00", "call_1", None):
        assert is_short_id(given := ids.next(written)) and given != written


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=150)
@given(data=st.data())
def test_any_text_cut_anywhere_gives_the_same_parts(model_dir, family, data):
    form = Model.of_family(model_dir, family).planner.template.form
    text = "".join(data.draw(st.lists(st.sampled_from(ingredients(form)) | st.text(max_size=3))))
    cuts = data.draw(st.sets(st.integers(0, len(text)), max_size=20))
    thinking, held = data.draw(st.tuples(st.sampled_from(Thinking), st.sampled_from([0, 9, inf])))
    check_any_cut(form, text, cuts, thinking, held)
