"""Several choices in one request: `n`, and batches of prompts."""

import asyncio

import pytest

from deployments.protocol import Delta, EngineError, Start
from tests.deployments.api.scripted import CHAT, COMPLETIONS, HELLO, ask, choices_of, chunks_of

both_modes = pytest.mark.parametrize("stream", [False, True])


@both_modes
async def test_every_choice_is_answered_and_each_prompt_counts_once(http, engine, stream):
    engine.start = Start({"device": 1}, replica="r7")
    fields = {"prompt": [[5, 6], [7, 8, 9]], "n": 3, "echo": True, "stream": stream}
    choices, usage = await choices_of(http, COMPLETIONS, **fields)
    for index, prompt in enumerate([[5, 6]] * 3 + [[7, 8, 9]] * 3):
        echoed = engine.tokenizer.decode(prompt, skip_special_tokens=False)
        assert "".join(piece["text"] for piece in choices[index]) == echoed + "Hi there."
        assert [p["finish_reason"] for p in choices[index] if p["finish_reason"]] == ["stop"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (5, 18)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 2}
    for prompt in fields["prompt"]:
        assert [r.follows for r in engine.requests if r.prompt == prompt] == [None, "r7", "r7"]
    assert len({request.id for request in engine.requests}) == 6


async def test_choices_have_their_own_seeds_which_the_requests_seed_fixes(http, engine):
    for seed, n in [(1, 4), (1, 4), (2, 4), (1, 1)]:
        await ask(http, CHAT, seed=seed, n=n)
    seeds = [request.sampling.seed for request in engine.requests]
    assert seeds[:4] == seeds[4:8]
    assert len(set(seeds[4:12])) == 8
    assert seeds[12] == seeds[0]
    assert all(0 <= seed < 2**63 for seed in seeds)


async def test_later_choices_wait_for_the_first_token_but_not_for_the_last(http, engine):
    log, all_started = [], asyncio.Barrier(3)

    async def generate(request):
        log.append("start")
        for _ in range(20):  # Lets any choice that is not held back start first.
            await asyncio.sleep(0)
        log.append("token")
        yield Delta([100], start=engine.start)
        await all_started.wait()
        yield Delta([100], "length")

    engine.generate = generate
    await asyncio.wait_for(ask(http, CHAT, n=3), 20)
    assert log == ["start", "token", "start", "start", "token", "token"]


@both_modes
async def test_one_failed_choice_fails_the_request_and_stops_the_rest(http, engine, stream):
    scripted = engine.generate

    async def fail():
        await engine.hung.wait()
        raise EngineError("replica died")
        yield

    engine.say("one two", then="hang")
    engine.generate = lambda request: fail() if request.id.endswith("-2") else scripted(request)
    response = await http.post(CHAT, json={"messages": HELLO, "n": 4, "stream": stream})
    last = chunks_of(response)[-1] if stream else response.json()
    assert last["error"]["message"] == "replica died"
    assert (len(engine.requests), engine.running) == (3, 0)


async def test_the_largest_batch_is_answered_in_order(http):
    choices, _ = await choices_of(http, COMPLETIONS, prompt=["a"] * 1024)
    assert list(choices) == list(range(1024))
