import asyncio

import httpx
import pytest

from deployments.api.admission import Budget
from deployments.api.response_store import ResponseStore
from deployments.api.routes import create_app
from deployments.protocol import UnavailableError
from tests.deployments.api.scripted import HELLO, serving
from tests.dialects import RESPONSES, error_of, post, tools_for, user
from tests.families import CALLS, REASONING, TOOLS, written

OFFER = {"input": HELLO, "tools": tools_for(RESPONSES, TOOLS)}


@pytest.fixture
def store_bytes():
    return 2**20


@pytest.fixture
def app(engine, model, observer, store_bytes):
    return create_app(serving(engine, model, observer, responses=ResponseStore(store_bytes)))


async def uses(http, reply, salt="", **headers):
    """Return the status of each way to read a response, and last of deleting it."""
    path, query = f"{RESPONSES}/{reply['id']}", {"cache_salt": salt}
    reference = {"type": "item_reference", "id": reply["output"][0]["id"]}
    bodies = {"previous_response_id": reply["id"], "input": "Go"}, {"input": [*HELLO, reference]}
    responses = [await http.post(RESPONSES, json=body | query, headers=headers) for body in bodies]
    for method in (http.get, http.delete):
        responses.append(await method(path, params=query, headers=headers))
    return [response.status_code for response in responses]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stored_response_stands_for_its_whole_history(http, engine, model, prompt, stream):
    engine.say(written(model.templater, "Wait.", CALLS[:1], REASONING))
    history, referring, new, previous = [], [], HELLO, None
    for _ in range(3):
        body = OFFER | {"input": new, "previous_response_id": previous, "instructions": "Only now."}
        reply = await post(http, RESPONSES, body | {"stream": stream})
        reply = reply[-1]["response"] if stream else reply
        assert (await http.get(f"{RESPONSES}/{reply['id']}")).json() == reply
        history += new + reply["output"]
        referring += new + [{"id": item["id"]} for item in reply["output"]]
        call_id, previous = reply["output"][-1]["call_id"], reply["id"]
        new = [{"type": "function_call_output", "call_id": call_id, "output": "Done"}]
    whole = await prompt(**OFFER | {"input": history + new})
    assert whole.count(REASONING) == 3
    assert await prompt(**OFFER | {"input": new, "previous_response_id": previous}) == whole
    assert await prompt(**OFFER | {"input": referring + new}) == whole


async def test_only_the_key_and_the_salt_that_wrote_a_response_can_use_it(http):
    mine = {"authorization": "Bearer mine"}
    reply = (await http.post(RESPONSES, json=OFFER | {"cache_salt": "s"}, headers=mine)).json()
    for salt, headers in [("", mine), ("t", mine), ("s", {}), ("s", {"x-api-key": "other"})]:
        assert await uses(http, reply, salt, **headers) == [404] * 4
    assert await uses(http, reply, "s", **{"x-api-key": "mine"}) == [200] * 4
    assert await uses(http, reply, "s", **mine) == [404] * 4  # It has been deleted.


@pytest.mark.parametrize(("store_bytes", "store"), [(0, True), (2**20, False)])
async def test_nothing_is_stored_if_the_operator_or_the_client_says_so(http, store):
    reply = await post(http, RESPONSES, OFFER | {"store": store})
    assert (reply["store"], await uses(http, reply)) == (False, [404] * 4)
    response = await http.post(RESPONSES, json={"previous_response_id": reply["id"]})
    assert error_of(RESPONSES, response)[0] == 404
    assert response.json()["error"]["code"] == "previous_response_not_found"


async def test_a_reference_cannot_be_repeated_to_make_a_huge_prompt(http):
    [item] = (await post(http, RESPONSES, OFFER))["output"]
    body = {"input": [user("a"), {"id": item["id"]}, {"id": item["id"]}]}
    assert (await http.post(RESPONSES, json=body)).json()["error"]["param"] == "input[2].id"


async def test_tools_that_an_item_added_carry_over(http, prompt):
    added = {"type": "additional_tools", "tools": OFFER["tools"]}
    reply = await post(http, RESPONSES, {"input": [added, *HELLO]})
    assert "write_file" in await prompt(previous_response_id=reply["id"], input="Go")


@pytest.mark.parametrize("store_bytes", [2**26])
@pytest.mark.parametrize(("size", "status"), [(2**19, 200), (2**20, 404)])
async def test_a_history_far_larger_than_the_context_is_not_kept(http, size, status):
    dropped = [{"type": "reasoning", "summary": "x" * size}, {"role": "assistant", "content": "Hi"}]
    reply = await post(http, RESPONSES, {"input": [*HELLO, *dropped, user("Go")]})
    assert (await uses(http, reply))[0] == status


async def test_reading_a_response_counts_against_the_budget(engine, model, observer):
    limit = 2**24
    app = create_app(serving(engine, model, observer, budget=Budget(lambda: limit)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as http:
        line = "x-anthropic-billing-header:" + "x" * 2**18  # It is repeated, and not tokenised.
        reply = await post(http, RESPONSES, OFFER | {"instructions": line})
        limit = 2**18
        assert (await http.get(f"{RESPONSES}/{reply['id']}")).status_code == 413


async def test_the_least_recently_used_parts_make_room():
    store = ResponseStore(35_000)
    store.write(dict.fromkeys([b"a", b"b", b"c"], "x" * 10_000))
    await store.read([b"a"])
    store.write({b"d": "x" * 10_000, b"too large": "x" * 35_000})
    assert set(await store.read([b"a", b"b", b"c", b"d", b"too large"])) == {b"a", b"c", b"d"}
    assert 30_000 < store.num_bytes <= 35_000


async def test_an_idle_store_forgets_by_itself():
    store = ResponseStore(seconds=0.02)
    for key in (b"first", b"after it has emptied"):
        store.write({key: "text"})
        assert store.num_bytes
        async with asyncio.timeout(30):
            while store.num_bytes:
                await asyncio.sleep(0.01)
        assert await store.read([key]) == {}


@pytest.mark.parametrize("all_answer", [True, False])
async def test_other_ingresses_are_asked_and_a_silent_one_is_not_taken_for_a_no(all_answer):
    async def ask_all(method, keys):
        return [getattr(other, method)(keys)], all_answer

    other, store = ResponseStore(), ResponseStore(ask_all=ask_all)
    other.write({b"a": "theirs"})
    store.write({b"b": "ours"})
    assert await store.read([b"a", b"b"]) == {b"a": "theirs", b"b": "ours"}
    assert await store.delete([b"a"]) and not other.num_bytes
    for method in (store.read, store.delete):
        if all_answer:
            assert not await method([b"a"])
        else:
            with pytest.raises(UnavailableError):
                await method([b"a"])
