import pytest

from deployments.api.text import Spellings
from tests.deployments.api.scripted import CHAT, COMPLETIONS, choices_of
from tests.deployments.api.test_text import sentencepiece

both_modes = pytest.mark.parametrize("stream", [False, True])


def column(pieces, name):
    return [item for piece in pieces if piece["logprobs"] for item in piece["logprobs"][name]]


@both_modes
@pytest.mark.parametrize("group", [1, 3])
async def test_chat_gives_exact_bytes_and_finite_numbers(http, engine, stream, group):
    said = "Привет 🦙\n\u00ad\ufffd"
    engine.say(said, group)
    choices, _ = await choices_of(http, CHAT, stream=stream, logprobs=True, top_logprobs=2)
    entries = column(choices[0], "content")
    assert b"".join(bytes(entry["bytes"]) for entry in entries) == said.encode()
    assert [entry["logprob"] for entry in entries] == [-token / 1000 for token in engine.tokens]
    assert [other["logprob"] for other in entries[0]["top_logprobs"]] == [-0.001, -9999]


@both_modes
async def test_logprobs_stop_where_usage_stops(http, engine, stream):
    engine.say("one two three four five", group=100)
    choices, usage = await choices_of(http, COMPLETIONS, stream=stream, logprobs=0, stop="wo thr")
    assert column(choices[0], "tokens") == ["one", " two", " three"]
    assert column(choices[0], "text_offset") == [0, 3, 7]
    assert [list(top) for top in column(choices[0], "top_logprobs")][:2] == [["one"], [" two"]]
    assert usage["completion_tokens"] == 3


@both_modes
@pytest.mark.parametrize("as_tokens", [False, True])
async def test_every_choice_echoes_the_prompt_that_only_one_scored(http, engine, stream, as_tokens):
    text = "<|im_start|>The old cat"
    tokens = engine.tokenizer.encode(text).ids
    fields = {"prompt": tokens if as_tokens else text, "echo": True, "logprobs": 1, "n": 2}
    choices, _ = await choices_of(http, COMPLETIONS, stream=stream, **fields)
    assert [request.prompt_logprobs for request in engine.requests] == [True, False]
    for pieces in choices.values():
        whole, names = "".join(piece["text"] for piece in pieces), column(pieces, "tokens")
        assert whole == "".join(names) == text + "Hi there."
        offsets = [len("".join(names[:at])) for at in range(len(names))]
        assert column(pieces, "text_offset") == offsets
        values = [-token / 1000 for token in tokens[1:] + engine.tokens]
        assert column(pieces, "token_logprobs") == [None, *values]
        first, *tables = column(pieces, "top_logprobs")
        assert first is None
        assert [table[name] for table, name in zip(tables, names[1:], strict=True)] == values


@both_modes
async def test_a_prompt_can_be_scored_without_an_answer(http, engine, model, stream):
    prompt = [300] * (model.max_context - 1)
    fields = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    choices, usage = await choices_of(http, COMPLETIONS, stream=stream, **fields)
    assert engine.requests[0].max_tokens == 1
    assert "".join(piece["text"] for piece in choices[0]) == model.tokenizer.decode(prompt)
    assert len(column(choices[0], "token_logprobs")) == len(prompt)
    assert (choices[0][-1]["finish_reason"], usage["completion_tokens"]) == ("length", 0)


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    spellings = Spellings(sentencepiece())
    assert spellings[1] == (" word", b" word")
    assert spellings[2] == ("bytes:\\xd0", b"\xd0")
    assert spellings[99] == ("", b"")  # A model's vocabulary may be padded beyond the tokenizer's.
