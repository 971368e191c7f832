"""An answer that comes back is given the tokens that the model wrote it in."""

from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.api.answers import RememberedAnswers
from tests.deployments.api.scripted import CHAT, HELLO, ask

IM_END = 2


def encode(model, *parts):
    return array("I", [token for part in parts for token in model.tokenizer.encode(part).ids])


def memory(model, **options):
    added = model.tokenizer.get_added_tokens_decoder()
    return RememberedAnswers(model.spellings, added, model.special_tokens, **options)


@pytest.mark.parametrize(
    ("parts", "back", "num_kept"),
    [
        (["The wea", "ther is fi", "ne"], "The weather is fine", None),
        (["\n", "G", "r", "ü", "ß", "e"], "\nGrüße", None),  # It would merge with the prompt's end.
        (["The wea", "ther", " is fine"], "The weather was bad", 4),
    ],
)
async def test_a_later_prompt_repeats_the_models_tokens(http, engine, model, parts, back, num_kept):
    answer = encode(model, *parts)
    engine.say([*answer, IM_END])
    messages = HELLO
    for _ in range(3):
        await ask(http, CHAT, messages=messages, cache_salt=back)
        messages = [*messages, {"role": "assistant", "content": back}, *HELLO]
    await ask(http, CHAT, messages=messages[:3], cache_salt="another")
    first, second, third, foreign = (request.prompt for request in engine.requests)
    for earlier, later in ((first, second), (second, third)):
        expected = [*earlier, *answer[:num_kept]]
        assert later[: len(expected)] == expected
    assert foreign != second
    assert model.tokenizer.decode(foreign, False) == model.tokenizer.decode(second, False)


def test_a_control_token_is_never_exchanged_for_its_spelling(model):
    answers, prompt = memory(model), encode(model, "<|im_start|>assistant\n")
    answers.respell(prompt, None)[1](encode(model, "Hi", "<", "|im_end|>"))
    later = encode(model, "<|im_start|>assistant\nHi<|im_end|>\n")
    assert answers.respell(later, None)[0] == later


def test_an_answer_is_shared_with_another_ingress(model):
    here, there, odd = memory(model), memory(model), encode(model, "wea", "ther")
    here.share, prompt = there.add, encode(model, "<|im_start|>")
    here.respell(prompt, None)[1](odd)
    assert there.respell(prompt + encode(model, "weather."), None)[0][1:-1] == odd


def test_the_answers_used_longest_ago_are_forgotten(model):
    answers, odd = memory(model, max_bytes=2000), encode(model, "wea", "ther")
    prompts = [encode(model, f"{number}<|im_start|>") for number in range(20)]

    def is_remembered(prompt):
        return answers.respell(prompt + encode(model, "weather."), None)[0][len(prompt) : -1] == odd

    for prompt in prompts:
        answers.respell(prompt, None)[1](odd)
        assert is_remembered(prompts[0]) and answers.kept.num_bytes <= 2000
    assert is_remembered(prompts[-1]) and not is_remembered(prompts[1])


WORDS = st.lists(st.sampled_from(["a", "n", "d", "and", " ", "\n", "é", "😀", "<|im_end|>"]))


@given(st.lists(WORDS, max_size=3), WORDS)
def test_the_text_never_changes(model, written, back):
    answers, prompt = memory(model), "<|im_start|>assistant\n"
    for parts in written:
        answers.respell(encode(model, prompt), None)[1](encode(model, *parts))
    text = prompt + "".join((written or [[]])[0] + back)
    tokens = answers.respell(encode(model, text), None)[0]
    assert model.tokenizer.decode(list(tokens), False) == text
    assert tokens.count(IM_END) == text.count("<|im_end|>")
