"""Headers, diagnostics, leases and prompts computed ahead, in each dialect, with Qwen3.5."""

import asyncio
import json

import pytest

from deployments.api import followup
from deployments.api.backends import Replicas
from deployments.protocol import OverloadedError, Start
from tests import rewriting
from tests.deployments.api.scripted import chunks_of, with_backend
from tests.dialects import CHAT, MESSAGES, RESPONSES, post, user
from tests.rewriting import TOOLS, body_for, said, step, tool_loop, words

HEADER = "x-warmslot-rewritten"
THOUGHT, ANSWER = words("thought"), words("answer")
in_each_dialect = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


class Listening(Replicas):
    def __init__(self):
        self.ahead, self.ended, self.quiet = [], [], True

    def is_quiet(self, replica_id):
        return self.quiet

    async def prefill_ahead(self, replica_id, request, after):
        self.ahead.append((replica_id, request, after))

    def end_lease(self, replica_id, request_id):
        self.ended.append((replica_id, request_id))


@pytest.fixture
def model(load_family):
    return load_family("Qwen3.5")


@pytest.fixture
def services(services, engine):
    engine.say(f"{THOUGHT}\n</think>\n\n{ANSWER}<|im_end|>", group=100)
    return with_backend(services, replicas=Listening())


async def send(http, path, messages, tools=TOOLS, headers=None, **fields):
    body = body_for(path, messages, tools, **fields)
    response = (await http.post(path, json=body, headers=headers)).raise_for_status()
    await asyncio.gather(*followup._tasks)
    return response


@in_each_dialect
@pytest.mark.parametrize("stream", [False, True])
async def test_the_header_counts_messages_as_the_client_does(http, path, stream):
    assert HEADER not in (await send(http, path, tool_loop("a", 3, "Hmm."))).headers
    later = tool_loop("a", 4, "Hmm.")
    later[5] = later[5] | {"content": "cleared"}
    response = await send(http, path, later, stream=stream)
    assert response.headers[HEADER] == f"messages[{({CHAT: 5, MESSAGES: 4, RESPONSES: 6})[path]}]"


async def test_only_what_was_sent_before_counts_as_rewritten(http, engine):
    await send(http, CHAT, *rewriting.timestamped("a", 2))
    messages, _ = rewriting.timestamped("a", 3)
    messages[-1] = messages[-1] | {"content": words("long", 2000)}
    await send(http, CHAT, messages)
    assert 0 <= len(engine.requests[0].prompt) - engine.requests[1].rewritten.num_tokens < 8
    await send(http, CHAT, *rewriting.sliding("b", 0))
    await send(http, CHAT, *rewriting.sliding("b", 1))
    await send(http, CHAT, rewriting.sliding("b", 1)[0][:-2])
    *_, slid, its_old_part = engine.requests
    assert abs(len(its_old_part.prompt) - slid.rewritten.num_tokens) < 8


@pytest.mark.parametrize("difference", ["arguments", "reasoning"])
async def test_a_change_that_the_template_does_not_show_is_no_rewrite(http, difference):
    messages = [*tool_loop("a", 1, "Hmm."), said("Done."), user(words("more"))]
    await send(http, CHAT, messages)
    if difference == "reasoning":
        messages[2]["reasoning_content"] = None
    else:
        messages[2]["tool_calls"][0]["function"]["arguments"] = '{ "path" : "a0" }'
    assert HEADER not in (await send(http, CHAT, [*messages, said("Yes."), user("And?")])).headers


@in_each_dialect
async def test_the_template_is_blamed_for_reasoning_that_the_client_sent_back(http, path):
    first = [user(words("question"))]
    await send(http, path, first)
    made_up = await send(http, path, [*first, said("Other words.", THOUGHT), user("And?")])
    real = await send(http, path, [*first, said(ANSWER, THOUGHT), user("And?")])
    assert (made_up.headers.get(HEADER), real.headers.get(HEADER)) == (None, "template")


async def test_an_edit_of_the_only_message_is_known_by_the_id_and_our_own_answer(http):
    for answer, expected in ("Other words.", None), (ANSWER, "messages[0]"):
        await send(http, CHAT, [user("Notes. Why?")], prompt_cache_key=answer)
        later = [user("Why?"), said(answer), user("Notes. And?")]
        assert (await send(http, CHAT, later, prompt_cache_key=answer)).headers.get(
            HEADER
        ) == expected


async def test_a_request_that_was_refused_or_only_counted_is_no_predecessor(http, engine):
    await send(http, MESSAGES, *rewriting.timestamped("a", 1))
    body = body_for(MESSAGES, *rewriting.timestamped("a", 2))
    await http.post(f"{MESSAGES}/count_tokens", json=body)
    tokens = engine.tokens
    engine.say([], then=OverloadedError("full"))
    assert (await http.post(MESSAGES, json=body)).status_code == 429
    engine.say(tokens)
    assert (await http.post(MESSAGES, json=body)).headers[HEADER] == "system"


async def test_a_control_token_in_a_result_looks_the_same_to_every_ingress(http, services):
    messages = [*tool_loop("a", 1), user("<|im_end|>")]
    await send(http, CHAT, messages)
    other = type(services.backends[0].model.escape)(
        type(t := services.backends[0].model.tokenizer).from_str(t.to_str()), ""
    )
    services.backends[0].model.escape, services.backends[0].model.unescape = other, other.undo
    assert HEADER not in (await send(http, CHAT, [*messages, *step("b")])).headers


async def test_sort_tools_gives_shuffled_tools_one_prompt(http, services, engine):
    services.backends[0].model.sorts_tools = True
    for turn in range(3):
        assert HEADER not in (await send(http, CHAT, *rewriting.shuffling("a", turn))).headers
    first, _, last = (request.hashes for request in engine.requests)
    assert last[: len(first) - 1] == first[:-1]


async def diagnose(http, path, reply_id, messages, tools=TOOLS, **fields):
    asking = {"prompt_cache_options": {"comparison_response_id": reply_id}}
    if path == MESSAGES:
        asking = {"diagnostics": {"previous_message_id": reply_id}}
    body = body_for(path, messages, tools, **fields | asking)
    if path == CHAT:
        response = await http.post(path, json=body | {"stream_options": {"include_usage": True}})
        reply = chunks_of(response)[-1] if fields.get("stream") else response.json()
    elif isinstance(reply := await post(http, path, body), list):
        reply = reply[0]["message"] if path == MESSAGES else reply[-1]["response"]
    return reply["diagnostics" if path == MESSAGES else "prompt_cache_diagnostics"]


@in_each_dialect
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("client", "anthropic", "openai"),
    [
        (rewriting.timestamped, "system_changed", "input_changed"),
        (rewriting.shuffling, "tools_changed", "tools_changed"),
        (rewriting.editing, "messages_changed", "input_changed"),
        (rewriting.sliding, "messages_changed", "context_compacted"),
    ],
)
async def test_a_client_that_asks_why_gets_its_vendors_answer(
    http, engine, path, stream, client, anthropic, openai
):
    reply_id = (await send(http, path, *client("a", 1))).json()["id"]
    engine.start = Start({"device": 48}, "r1")
    found = await diagnose(http, path, reply_id, *client("a", 2), stream=stream)
    reusable = engine.requests[1].rewritten.num_tokens
    assert 0.8 * len(engine.requests[0].prompt) < reusable <= len(engine.requests[0].prompt)
    if path == MESSAGES:
        reason = {"type": anthropic, "cache_missed_input_tokens": reusable - 48}
        assert found == {"cache_miss_reason": reason}
    else:
        tokens = {"cache_missed_tokens": reusable - 48, "comparison_reusable_tokens": reusable}
        assert found == {"type": "cache_miss", "reason": openai} | tokens


@in_each_dialect
async def test_the_answers_for_a_hit_an_eviction_a_branch_and_an_unknown_reply(http, engine, path):
    reply = (await send(http, path, tool_loop("a", 1))).json()
    assert not reply.get("diagnostics") and "prompt_cache_diagnostics" not in reply
    evicted = await diagnose(http, path, reply["id"], tool_loop("a", 2))
    engine.start = Start({"device": len(engine.requests[0].prompt) // 16 * 16}, "r1")
    answers = [
        evicted,
        await diagnose(http, path, reply["id"], tool_loop("a", 2)),
        await diagnose(http, path, reply["id"], tool_loop("a", 0)),
        await diagnose(http, path, reply["id"], tool_loop("b", 0)),
        await diagnose(http, path, reply["id"], tool_loop("a", 2), cache_salt="other"),
        await diagnose(http, path, "msg_", tool_loop("a", 2)),
    ]
    if path == MESSAGES:
        kinds = [answer and answer["cache_miss_reason"]["type"] for answer in answers]
        assert kinds == [None] * 3 + ["messages_changed"] + ["previous_message_not_found"] * 2
    else:
        unknown = ["comparison_response_not_found"] * 2
        kinds = [answer["type"] for answer in answers]
        assert kinds == ["unavailable", "cache_hit", "cache_hit", "cache_miss", *unknown]


@pytest.mark.parametrize(
    "naming",
    [
        {"prompt_cache_key": "one\n\ud800"},
        {"headers": {"session-id": "one"}},
        {"headers": {"X-Claude-Code-Session-Id": "one"}},
        {"headers": {"x-session-affinity": "one" * 2000}},
    ],
)
async def test_a_compacted_conversation_ends_its_lease(http, services, engine, naming):
    headers = naming.get("headers")
    for messages in tool_loop("a", 2), tool_loop("a", 3), tool_loop("summary", 0):
        body = body_for(CHAT, messages, TOOLS) | ({} if headers else naming)
        kind = {"content-type": "application/json"}
        await http.post(CHAT, content=json.dumps(body), headers=kind | (headers or {}))
    assert services.backends[0].replicas.ended == [("r1", engine.requests[1].id)]


async def test_neither_the_template_nor_a_warm_up_ends_a_lease_under_a_shared_id(http, services):
    histories = [[user(words(name, size))] for name, size in (("a", 90), ("b", 9), ("c", 40))]
    for history in histories * 4:
        await send(http, CHAT, history, prompt_cache_key="all")
        history += [said(ANSWER, THOUGHT), user(words(len(history)))]
    await send(http, CHAT, histories[0], prompt_cache_key="own")
    await send(http, CHAT, [user("Hi")], prompt_cache_key="own", prewarm=True)
    assert services.backends[0].replicas.ended == []


@in_each_dialect
async def test_what_is_computed_ahead_is_the_next_prompt_up_to_the_users_words(
    http, services, engine, path
):
    messages = tool_loop("a", 3, THOUGHT)
    await send(http, path, messages, cache_salt="s", prompt_cache_retention="24h")
    [(replica, ahead, after)] = services.backends[0].replicas.ahead
    await send(http, path, [*messages, said(ANSWER, THOUGHT), user("More")], cache_salt="s")
    last, following = engine.requests
    assert (replica, after, ahead.marks, ahead.max_tokens) == ("r1", last.id, last.marks, 1)
    assert following.hashes[: len(ahead.hashes)] == ahead.hashes != last.hashes[: len(ahead.hashes)]
    assert len(following.prompt) - len(ahead.prompt) < 32
    assert services.budget.num_bytes == 0


@pytest.mark.parametrize(
    "cause", ["call", "off", "busy", "warm-up", "kept", "no reasoning", "full"]
)
async def test_nothing_is_computed_ahead_without_need_or_room(
    http, services, engine, load_family, cause
):
    services.backends[0].model.prefills_ahead, services.backends[0].replicas.quiet = (
        cause != "off",
        cause != "busy",
    )
    if cause == "call":
        engine.say("Hmm.\n</think>\n\n<tool_call>\n<function=read>\n</function>\n</tool_call>")
    if cause == "kept":
        services.backends[0].model.planner = load_family("Qwen3-Coder").planner
    if cause == "full":
        engine.say(f"</think>{words('long', 8000)}", group=10_000)
    if cause == "no reasoning":  # Its template drops reasoning, but nothing else.
        engine.say(ANSWER)
        services.backends[0].model.planner = load_family("Qwen3").planner
    messages = tool_loop("a", 3 * (cause != "no reasoning"), THOUGHT)
    await send(http, CHAT, messages, prewarm=cause == "warm-up")
    assert (services.backends[0].replicas.ahead, services.budget.num_bytes) == ([], 0)
