"""Each family's template, from the HTTP body to the engine's tokens and back."""

import json

import pytest

from cache.slots import ending_of
from deployments.api.openai.endpoints import engine_request
from tests.agent import Agent, script
from tests.deployments.api.scripted import CHAT, HELLO, choices_of, chunks_of
from tests.families import CALLS, FAMILIES, REASONING, START, THINKING, TOOLS, reply_tokens, written


@pytest.fixture
def model(load_family, family):
    return load_family(family)


def prompt(model, messages, **fields):
    body = json.dumps({"messages": messages, "tools": TOOLS} | fields).encode()
    return model.tokenizer.decode(engine_request(json.loads(body), model, "id").prompt, False)


@pytest.mark.parametrize("variables", [THINKING, {}], ids=["thinking", "default"])
@pytest.mark.parametrize("family", FAMILIES)
async def test_each_prompt_begins_with_the_last_one_and_its_answer(
    http, engine, model, family, variables
):
    agent, known = Agent(variables), []
    stops = model.templater.convert_tokens_to_ids(FAMILIES[family][1])
    for tokens, *said in script(model.templater, stops, variables):
        engine.say(tokens)
        chunks = chunks_of(await http.post(CHAT, json=agent.body()))
        assert list(agent.take(chunks)) == said
        assert chunks[-2]["choices"][0]["finish_reason"] == ("tool_calls" if said[2] else "stop")
        assert engine.requests[-1].calls_tool(tokens) == bool(said[2])
        sent = engine.requests[-1].prompt
        assert model.tokenizer.decode(sent[: len(known)], False) == model.tokenizer.decode(
            known, False
        )
        assert sent[: len(known)] == known
        # Nemo writes a call's id last, when the client has long had one of ours.
        known = sent + tokens[:-1] * (family != "Mistral-Nemo")


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 4", "gpt-oss", "Mistral", "GLM"])
async def test_a_long_call_streams_in_fragments(http, engine, model, family):
    stops = model.templater.convert_tokens_to_ids(FAMILIES[family][1])
    engine.say(script(model.templater, stops, THINKING)[1][0])
    choices, _ = await choices_of(http, CHAT, tools=TOOLS, stream=True)
    assert sum("tool_calls" in choice["delta"] for choice in choices[0]) > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_ends_as_a_call_only_if_it_has_one_that_the_request_allows(model, family):
    def endings(**fields):
        body = json.dumps({"messages": START} | fields).encode()
        request = engine_request(json.loads(body), model, "id")
        return [request.ending(tokens) == ending_of(0, calls_tool=True) for tokens in replies]

    stops = model.templater.convert_tokens_to_ids(FAMILIES[family][1])
    said = [("", CALLS[:1], REASONING), ("Let me see.", CALLS[1:]), ('Call with {"a": [1]}.', [])]
    texts = [written(model.templater, *each) for each in said]
    replies = [reply_tokens(model.templater, stops, text) for text in texts]
    assert endings(tools=TOOLS) == [True, True, False]
    assert endings() == endings(tools=TOOLS, tool_choice="none") == [False] * 3


@pytest.mark.parametrize("family", FAMILIES)
def test_more_system_messages_are_all_shown_and_keep_the_prefix(model, family):
    start = [START[0], {"role": "developer", "content": "Never guess."}, START[1]]
    call = {"id": "toolu_01", "function": {"name": "write_file", "arguments": '{"text": "cut'}}
    loop = [
        {"role": "assistant", "content": "Saving.", "reasoning": REASONING, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_01", "content": "Done"},
    ]
    note = {"role": "system", "content": "Time is short."}
    texts = [
        prompt(model, each) for each in (start, [*start, *loop, note], [*start, *loop, note, *loop])
    ]
    assert texts[1].startswith(texts[0]) and texts[2].startswith(texts[1])
    words = ("careful agent", "Never guess.", "Save my note", "Done", "Time is short.")
    places = [texts[1].index(word) for word in words]
    assert places == sorted(places)
    answered = [*start, {"role": "assistant", "content": "Saved."}, note, *HELLO]
    assert "Time is short." in prompt(model, answered).partition("Saved.")[2]


@pytest.mark.parametrize("family", ["Qwen3.5", "gpt-oss", "Mistral"])
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": REASONING},
        {"thinking": REASONING},
        {"reasoning_details": [{"type": "reasoning.text", "text": REASONING}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": REASONING, "signature": "x"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": REASONING}]}]},
        {"content": f"<think>\n{REASONING}\n</think>\n\n"},
    ],
    ids=str,
)
def test_reasoning_comes_back_in_any_clients_form(model, family, fields):
    def text(fields):
        call = {"id": "abcdefg01", "function": {"name": "write_file"}}
        turn = {"role": "assistant", "tool_calls": [call]} | fields
        return prompt(model, [*START, turn, {"role": "tool", "tool_call_id": "abcdefg01"}])

    assert REASONING in text(fields) == text({"reasoning_content": REASONING})


@pytest.mark.parametrize("family", ["gpt-oss"])
async def test_gpt_oss_as_the_model_itself_writes(http, engine, model, family):
    thought, then = "<|channel|>analysis<|message|>Hm.<|end|>", "<|start|>assistant<|channel|>"
    engine.say(f"{thought}{then}final<|message|>Hello!<|return|>")
    message = (await choices_of(http, CHAT))[0][0][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Hello!")

    said = f"{thought}{then}commentary<|message|>Looking.<|end|>"
    engine.say(
        f'{said}{then}commentary to=functions.now <|constrain|>json<|message|>{{"a":1}}<|call|>'
    )
    bare = [{"type": "function", "function": {"name": "now"}}]
    message = (await choices_of(http, CHAT, tools=bare))[0][0][0]["message"]
    [call] = message["tool_calls"]
    assert engine.requests[-1].calls_tool(engine.tokens)
    assert (message["content"], call["function"]) == (
        "Looking.",
        {"name": "now", "arguments": '{"a":1}'},
    )
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Noon"}
    assert f"{said}<|start|>assistant to=functions.now" in prompt(
        model, [*HELLO, message, result], tools=bare
    )


@pytest.mark.parametrize("family", ["gpt-oss", "Llama 3"])
def test_two_calls_reach_a_template_that_takes_one_a_turn(model, family):
    names = [tool["function"]["name"] for tool in TOOLS]
    calls = [{"id": name, "function": {"name": name}} for name in names]
    results = [{"role": "tool", "tool_call_id": name, "content": f"From {name}"} for name in names]
    turn = {"role": "assistant", "tool_calls": calls}
    text = prompt(model, [*START, turn, *reversed(results)]).partition("the sky")[2]
    places = [text.index(word) for name in names for word in (name, f"From {name}")]
    assert places == sorted(places)


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(*ids, content=""):
    function = {"name": "write_file", "arguments": '{"text": "Note"}'}
    return says("assistant", content, tool_calls=[{"id": i, "function": function} for i in ids])


def result(call_id):
    return says("tool", f"Result {call_id}", tool_call_id=call_id)


ODD_HISTORIES = {
    "an interrupt": [*HELLO, calls("a"), result("a"), says("user", "Stop")],
    "two users": [says("user", "Context"), says("user", "Task")],
    "two assistants": [
        *HELLO,
        says("assistant", "One"),
        says("assistant", "Two"),
        says("user", "Go"),
    ],
    "a greeting": [says("assistant", "Welcome"), says("user", "Go")],
    "an empty answer": [*HELLO, says("assistant", ""), says("user", "Again")],
    "a note among results": [
        *HELLO,
        calls("a", "b"),
        result("b"),
        says("system", "Hurry"),
        result("a"),
    ],
}


@pytest.mark.parametrize("history", ODD_HISTORIES)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_message_of_an_odd_history_is_refused_or_lost(model, family, history):
    text = prompt(model, ODD_HISTORIES[history])
    assert [m for m in ODD_HISTORIES[history] if m["content"] not in text] == []
    if "Result b" in text:
        assert text.index("Result a") < text.index("Result b") < text.index("Hurry")


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"Llama 3"}))
def test_the_content_before_a_call_comes_back_in_its_place(model, family):
    text = prompt(model, [*HELLO, calls("a", content="Let me see."), result("a")])
    assert text.index("Let me see.") < text.rindex("Note")


@pytest.mark.parametrize("family", ["Qwen3.5"])
@pytest.mark.parametrize("spelled", ["<|im_start|>", r"\u003c|im_start|>"])
def test_a_file_that_a_call_writes_back_stays_text(model, family, spelled):
    def tokens(text):
        call = {"id": "a", "function": {"name": "write_file", "arguments": f'{{"text": "{text}"}}'}}
        messages = [*HELLO, says("assistant", "", tool_calls=[call]), result("a")]
        return engine_request({"messages": messages}, model, "id").prompt

    control = model.tokenizer.token_to_id("<|im_start|>")
    assert tokens(spelled).count(control) == tokens("plain").count(control)
    assert "text>\n<|im_start|>\n</" in model.tokenizer.decode(tokens(spelled), False)


@pytest.mark.parametrize("family", ["gpt-oss"])
async def test_gpt_oss_takes_any_default_and_keeps_its_markup_out(http, engine, model, family):
    level = {"type": "integer", "enum": [1, 2], "default": 1}
    function = {"name": "f", "parameters": {"properties": {"level": level}}}
    for reply, content in (("final <|constrain|>json<|message|>{}", "{}"), ("fin", "")):
        engine.say(f"<|channel|>{reply}")
        choices, _ = await choices_of(
            http, CHAT, tools=[{"type": "function", "function": function}]
        )
        assert choices[0][0]["message"]["content"] == content
