"""Rewrites and their remedies through `serve run`, with Qwen3.5's template and two ingresses."""

import json
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest

from benchmarks.server import wait_until
from tests import rewriting
from tests.dialects import CHAT, MESSAGES, RESPONSES, limit, user
from tests.e2e.cued_model import serve_cued
from tests.families import REASONING
from tests.rewriting import TOOLS, body_for, said, system, tool_loop, words

BLOCK, ANSWER = 16, words("answer", 60)
HEADER = "x-warmslot-rewritten"
CALL = ("read", {"path": "a"})


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "requests.jsonl"


@pytest.fixture(scope="module")
def server(tmp_path_factory, model_dir, log):
    settings = {"replicas": 1, "ingresses": 2, "kv_cache_tokens": 2**17, "request_log": log}
    with serve_cued(tmp_path_factory.mktemp("model"), model_dir, **settings) as server:
        server.wait_for_ingresses(2)
        yield server


def counters(server):
    """Return the misses by cause, the rewritten tokens by part, and the prompts' by source."""
    names = "missed", "rewritten", "prompt"
    counted = {f"warmslot_{name}_tokens_total": Counter() for name in names}
    for sample in server.samples():
        if sample.name in counted:
            [label] = sample.labels.keys() - {"replica", "model"}
            counted[sample.name][sample.labels[label]] += sample.value
    return list(counted.values())


def sizes(path, reply):
    """Return the tokens of a reply's prompt, and those that were cached."""
    usage = reply["usage"]
    if path == MESSAGES:
        return sum(usage.values()) - usage["output_tokens"], usage["cache_read_input_tokens"]
    name = "prompt_tokens" if path == CHAT else "input_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


def count_tokens(server, messages, tools):
    body = {"messages": messages, "tools": tools}
    return server.http.post("/tokenize", json=body).raise_for_status().json()["count"]


@pytest.mark.parametrize("with_id", [False, True], ids=["no id", "id"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    ("client", "parts"),
    [
        (rewriting.timestamped, ["system"] * 3),
        (rewriting.shuffling, ["tools"] * 3),
        (rewriting.sliding, ["messages[2]"] * 3),
        (rewriting.editing, ["messages[3]"] * 3),
        (rewriting.thinking_aloud, [None, "template", None]),
        (rewriting.well_behaved, [None] * 3),
        (rewriting.fresh, [None] * 3),
    ],
)
def test_each_client_gets_the_right_part_for_its_avoidable_misses(
    server, path, with_id, client, parts
):
    server.teach({"": CALL})  # After a call nothing is computed ahead, which would hide the miss.
    salt, found, avoidable = f"{client.__name__} {path} {with_id}", [], 0
    headers = {"session-id": salt} if with_id else {}
    before = counters(server)
    for turn in range(4):
        messages, tools = client("a", turn)
        body = body_for(path, messages, tools, cache_salt=salt, **limit(path, 200))
        response = server.http.post(path, json=body, headers=headers).raise_for_status()
        found.append(response.headers.get(HEADER))
        missed, by_part, by_source = (
            now - then for now, then in zip(counters(server), before, strict=True)
        )
        if found[-1]:  # All but the last answer and what follows it has been sent before.
            known = count_tokens(server, messages[:-2], tools) // BLOCK * BLOCK
            if client is rewriting.thinking_aloud:
                known = count_tokens(server, [*messages[:-2], user("")], tools) // BLOCK * BLOCK
            avoidable += known - sizes(path, response.json())[1]
    if path != CHAT:  # The system prompt is not among their messages.
        parts = [part and part.replace("2", "1").replace("3", "2") for part in parts]
    assert found == [None, *parts]
    assert missed.total() == by_source["computed"]
    assert 0.9 * avoidable <= missed["rewritten"] <= 1.3 * avoidable
    assert by_part == Counter({p.partition("[")[0]: missed["rewritten"] for p in parts if p})
    assert bool(avoidable) == any(parts)


def test_the_operator_sees_who_lost_how_much(server, log):
    server.teach({"": CALL})
    name, before = '<b>"\ud800' + "x" * 999, counters(server)[0]
    headers = {"content-type": "application/json", "user-agent": "clock/1", "x-request-id": "late"}
    for turn in range(6):
        body = body_for(CHAT, *rewriting.timestamped("b", 20 + turn), prompt_cache_key=name)
        server.http.post(CHAT, content=json.dumps(body), headers=headers).raise_for_status()
        lost = (counters(server)[0] - before)["rewritten"]
    first, *_ = server.http.get("/rewrites").json()["rewrites"]
    assert first.pop("last_seen") > 0
    assert first.pop("model") == server.replicas()[0]["model"]
    what = {"part": "system", "change": "edited", "place": "system"}
    assert first == {
        "client": name[:128],
        "user_agent": "clock/1",
        **what,
        "requests": 5,
        "tokens": lost,
    }
    assert server.http.get("/rewrites", headers={"x-api-key": "wrong"}).status_code == 401
    wait_until(lambda: log.read_text().count('"late"') == 6)
    lines = [json.loads(line) for line in log.read_text().splitlines() if '"late"' in line]
    assert Counter((line["rewritten"], line["change"]) for line in lines) == {
        (None, None): 1,
        ("system", "edited"): 5,
    }


def test_after_a_pause_only_the_new_message_is_computed(server):
    server.teach({"": ANSWER})
    messages, before = tool_loop("c", 6, REASONING), server.metric("prefill_ahead_tokens_total")
    reply = server.http.post(CHAT, json=body_for(CHAT, messages, TOOLS)).json()
    assert reply["choices"][0]["message"]["content"] == ANSWER
    ahead = wait_until(lambda: server.metric("prefill_ahead_tokens_total") - before)
    following = body_for(CHAT, [*messages, said(ANSWER, REASONING), user("Thanks")], TOOLS)
    total, cached = sizes(CHAT, server.http.post(CHAT, json=following).json())
    assert total - cached < 2 * BLOCK < 400 < ahead
    server.teach({"": CALL})  # So nothing is computed ahead for this twin.
    for body in body_for(CHAT, messages, TOOLS), following:
        reply = server.http.post(CHAT, json=body | {"cache_salt": "twin"}).json()
    assert total - sizes(CHAT, reply)[1] >= ahead - 1


def test_a_compacted_conversation_gives_up_its_lease(server):
    def long_leases():
        return [s for s in server.http.get("/slots").json()["slots"] if s["lease_s"] > 80_000]

    def send(messages, name, **fields):
        body = body_for(CHAT, messages, prompt_cache_key=name, cache_salt="compacts", **fields)
        server.http.post(CHAT, json=body).raise_for_status()
        counters(server)  # By now the other ingress has heard of it.

    server.teach({"": ANSWER})  # After a call, a shorter request could be a subagent's.
    rules = system("Be brief.")
    history = [rules, user(words("d", 200)), said(words("e", 200)), user("Go on")]
    send(history, "long", prompt_cache_retention="24h")
    send([rules, user(words("summary", 100))], "other")  # too unlike it to take over its slot
    assert len(long_leases()) == 1
    send([rules, user(words("own summary", 100))], "long")
    wait_until(lambda: not long_leases())


def test_killing_one_of_two_ingresses_fails_only_its_own_connections(server):
    def holder(response):
        port = response.extensions["network_stream"].get_extra_info("client_addr")[1]
        ports = {p: [c.raddr and c.raddr.port for c in p.net_connections()] for p in ingresses}
        return next(process for process in ingresses if port in ports[process])

    def ends_well(lines):
        try:
            return "data: [DONE]" in lines
        except httpx.TransportError:
            return False

    ingresses, streams = server.ingresses(), []
    body = {"prompt": "Go", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with ExitStack() as stack:
        while len({process for process, _ in streams}) < 2:
            response = stack.enter_context(server.http.stream("POST", "/v1/completions", json=body))
            streams.append((holder(response), response.iter_lines()))
        streams[-1][0].kill()
        assert [ends_well(lines) for _, lines in streams] == [True] * (len(streams) - 1) + [False]
    assert [server.complete("Hi").status_code for _ in range(10)] == [200] * 10
    wait_until(lambda: server.metric("requests_running") == 0)
