"""The OpenAI surface through `serve run`, with a strict client, on both engines."""

import json

import pytest

from benchmarks.server import cached_tokens, wait_until
from tests.e2e.prompts import prompt
from tests.reference import TEXTS, greedy, logprobs, tokenizer
from tests.resources import MODEL

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def chat(server, **fields):
    return server.openai.chat.completions.create(**{"model": MODEL, "messages": QUESTION} | fields)


@pytest.mark.parametrize(("min_tokens", "count"), [(10, 11), (0, 1)])
def test_min_tokens_holds_back_a_favoured_stop_token(either_server, min_tokens, count):
    bias = {str(tokenizer().eos_token_id): 100}
    reply = chat(either_server, logit_bias=bias, extra_body={"min_tokens": min_tokens})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (count, "stop")


def test_a_stream_of_emoji_and_cyrillic_equals_the_whole_text(either_server):
    fields = {"model": MODEL, "prompt": "Привет 🙂🙂 мир! " * 3, "max_tokens": 20, "temperature": 0}
    whole = either_server.openai.completions.create(**fields).choices[0].text
    with either_server.http.stream(
        "POST", "/v1/completions", json=fields | {"stream": True}
    ) as reply:
        chunks = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == whole
    assert "🙂" in whole


def test_a_stop_string_across_tokens_is_never_sent(either_server):
    expected = tokenizer().decode(greedy(TEXTS[0], 32)[1])
    stop = expected[12:24]
    reply = either_server.complete(TEXTS[0], 32, stop=stop).json()["choices"][0]
    assert (reply["text"], reply["finish_reason"]) == (expected[: expected.index(stop)], "stop")


def test_a_stream_ends_with_usage_and_keeps_to_its_limit(either_server):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = chat(either_server, max_completion_tokens=3, temperature=0, tools=[], **options)
    assert (last.choices, last.usage.completion_tokens) == ([], 3)


def test_a_schema_shapes_the_answer(either_server):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = chat(either_server, response_format=shape, temperature=0, max_tokens=60)
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


def test_a_required_tool_is_called_and_its_result_is_accepted(either_server):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    [choice] = chat(
        either_server,
        tools=tools,
        tool_choice="required",
        temperature=0,
        parallel_tool_calls=False,
        max_tokens=80,
    ).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    messages = [*QUESTION, choice.message.model_dump(), result]
    assert chat(either_server, messages=messages, tools=tools, max_tokens=2).usage.completion_tokens


def test_several_choices_differ_and_compute_their_prompt_once(empty_server):
    def num_stored():
        return sum(replica["indexed_blocks"] for replica in empty_server.replicas())

    reply = empty_server.complete(prompt(0, 193), 8, n=8, temperature=1.5, seed=1).json()
    assert len({choice["text"] for choice in reply["choices"]}) == 8
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (193, 64)
    assert wait_until(lambda: (count := num_stored()) >= 12 and count) == 12


def test_echo_scores_a_batch_of_prompts_that_are_already_cached(either_server):
    prompts = [prompt(number, 40) for number in range(2)]
    either_server.complete(prompts)
    reply = either_server.complete(prompts, 0, echo=True, logprobs=1).json()
    for tokens, choice in zip(prompts, reply["choices"], strict=True):
        expected = logprobs(tokens)[range(39), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=2e-3)


def test_a_salt_separates_hits_and_slots(empty_server):
    replies = [empty_server.complete(prompt(0, 70), cache_salt=salt) for salt in "aba"]
    assert list(map(cached_tokens, replies)) == [0, 0, 64]
    seats = [(r.headers["x-warmslot-replica"], r.headers["x-warmslot-slot"]) for r in replies]
    assert seats[0] == seats[2] != seats[1]
