"""Do several ingresses serve conversations as well as one? python -m benchmarks.ingresses

Each turn comes on a new connection, so it may reach any ingress. It sends the last answer back, and
now and then it edits an earlier message. The engines only pretend to compute.
"""

import asyncio
import random
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp

from benchmarks.ingress_cost import CHAT
from benchmarks.pretend import Pretend, chat_body, history
from benchmarks.server import Server

CONVERSATIONS, TURNS, FIRST_TOKENS, ANSWER_TOKENS = 24, 16, 4000, 100
SHORT_REQUESTS = 500
EDITED = 0.15  # of the turns
CACHE_TOKENS = 150_000  # on each of two replicas: a little too few


async def converse(http: aiohttp.ClientSession, pretend: Pretend, number: int) -> Counter[str]:
    rng, texts, counts = random.Random(number), pretend.texts(number), Counter[str]()
    messages = history(texts, FIRST_TOKENS)
    for turn in range(TURNS):
        await asyncio.sleep(rng.random())
        edited = None
        if turn and rng.random() < EDITED:
            edited = rng.randrange(len(messages) // 4, len(messages) // 2) * 2
            messages[edited] = {"role": "user", "content": next(texts)}
        messages.append({"role": "user", "content": next(texts)})
        async with http.post(CHAT, json=chat_body(messages, ANSWER_TOKENS)) as response:
            reply, blamed = await response.json(), response.headers.get("x-warmslot-rewritten")
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        counts["prompt"] += reply["usage"]["prompt_tokens"]
        counts["cached"] += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        counts["edits"] += edited is not None
        counts["found" if blamed == f"messages[{edited}]" else "wrong"] += blamed is not None
    return counts


async def replay(server: Server, pretend: Pretend) -> Counter[str]:
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(
        server.url, connector=connector, raise_for_status=True
    ) as http:
        each = await asyncio.gather(*(converse(http, pretend, n) for n in range(CONVERSATIONS)))
    return sum(each, Counter())


def cost_of_hearing(server: Server) -> float:
    """Return the milliseconds that an ingress spends on a short request that another serves."""
    ingresses = server.ingresses()
    del server.http.headers["connection"]  # All come on one.
    before = [sum(process.cpu_times()[:2]) for process in ingresses]
    for number in range(SHORT_REQUESTS):
        server.http.post(CHAT, json=chat_body([{"role": "user", "content": str(number)}], 1))
    used = [sum(p.cpu_times()[:2]) - then for p, then in zip(ingresses, before, strict=True)]
    return 1000 * float(min(used)) / SHORT_REQUESTS


def measure(pretend: Pretend, count: int) -> None:
    with pretend.serve(
        ingresses=count, replicas=2, kv_cache_tokens=CACHE_TOKENS, ram_cache=0
    ) as server:
        server.wait_for_ingresses(count)
        totals = asyncio.run(replay(server, pretend))
        hearing = f"{cost_of_hearing(server):.2f}" if count > 1 else ""
    rewrites = f"{totals['found']} of {totals['edits']} | {totals['wrong']} | {hearing}"
    print(f"| {count} | {totals['cached'] / totals['prompt']:.3f} | {rewrites} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pretend = Pretend(Path(folder))
        print("| Ingresses | Hit rate | Rewrites found | Wrongly blamed | Hearing, ms |")
        print("|---|---|---|---|---|")
        for count in (1, 2, 4):
            measure(pretend, count)


if __name__ == "__main__":
    main()
