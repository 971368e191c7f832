"""Successful throughput at ten times the peak: python -m benchmarks.overload"""

import argparse
import asyncio
import random
import sys
import time
from collections import defaultdict
from statistics import median

import aiohttp

from benchmarks.server import Server, serve_run

REPLICAS, MAX_RUNNING, MAX_QUEUED = 2, 8, 4
PROMPT_TOKENS, ANSWER_TOKENS = 48, range(8, 33)  # Equal answers would end in waves.
OVERLOAD, TARGET = 10, 0.9


class Load:
    def __init__(self, server: Server, session: aiohttp.ClientSession, seconds: float) -> None:
        self._server, self._session, self._seconds = server, session, seconds
        self._rng = random.Random(0)
        self.replies: dict[tuple[str, int | str], list[float]] = defaultdict(list)

    async def closed_loop(self, num_clients: int) -> float:
        async def client() -> None:
            while not rate.done():
                await self._complete()

        rate = asyncio.create_task(self._measure())
        await asyncio.gather(*(client() for _ in range(num_clients)))
        return await rate

    async def open_loop(self, per_second: float) -> float:
        rate, due = asyncio.create_task(self._measure()), time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while not rate.done():
                requests.create_task(self._complete())
                due += self._rng.expovariate(per_second)
                await asyncio.sleep(due - time.monotonic())
        return await rate

    async def _measure(self) -> float:
        """Return answers a second. Counting their tokens keeps those at the edges from blurring it.

        No client leaves, and a refused request makes no token, so all belong to replies of 200.
        """
        answers, deadline = self.replies["/v1/completions", 200], time.monotonic() + 60
        steady = len(answers) + REPLICAS * MAX_RUNNING  # The first batches prefill all at once.
        while len(answers) < steady and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        began, before = await self._count_tokens()
        while time.monotonic() < began + self._seconds:
            await asyncio.sleep(2)
            await self._send("GET", "/health")
            await self._send("GET", "/metrics")
        ended, after = await self._count_tokens()
        return (after - before) / (ended - began) / median(ANSWER_TOKENS)

    async def _count_tokens(self) -> tuple[float, float]:
        count = await asyncio.to_thread(self._server.metric, "generated_tokens_total")
        return time.monotonic(), count

    async def _complete(self) -> None:
        body = {
            "prompt": self._rng.choices(range(100, 40_000), k=PROMPT_TOKENS),
            "max_tokens": self._rng.choice(ANSWER_TOKENS),
            "temperature": 0,
            "ignore_eos": True,
        }
        await self._send("POST", "/v1/completions", body)

    async def _send(self, method: str, path: str, body: object = None) -> None:
        began = time.monotonic()
        try:
            async with self._session.request(method, path, json=body) as reply:
                await reply.read()
                outcome: int | str = reply.status
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome = type(error).__name__
        self.replies[path, outcome].append(time.monotonic() - began)


async def run(server: Server, seconds: float) -> list[str]:
    async with aiohttp.ClientSession(
        server.url,
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=60),
    ) as session:
        load, peak = Load(server, session, seconds), 0.0
        for num_clients in REPLICAS * MAX_RUNNING, REPLICAS * (MAX_RUNNING + MAX_QUEUED // 2):
            rate = await load.closed_loop(num_clients)
            print(f"{num_clients} clients: {rate:.2f} answers/s", flush=True)
            peak = max(peak, rate)
        if not peak:
            return ["no token was generated: the machine is too busy, or --seconds too small"]
        outcomes = set(load.replies)
        load.replies.clear()
        rate = await load.open_loop(OVERLOAD * peak)
    print(f"{OVERLOAD * peak:.1f} requests/s offered: {rate:.2f} answers/s")
    for (path, outcome), times in sorted(load.replies.items(), key=str):
        if times:
            spread = f"median {median(times):.3f} s, slowest {max(times):.3f} s"
            print(f"  {path:16} {outcome}: {len(times):5} replies, {spread}")
    print(f"Successful throughput is {rate / peak:.2f} of the peak (target {TARGET}).")
    problems = [
        f"{path} answered {outcome}"
        for path, outcome in outcomes | load.replies.keys()
        if outcome != 200 and (path, outcome) != ("/v1/completions", 429)
    ]
    if ("/v1/completions", 429) not in load.replies:
        problems.append("nothing was refused, so this was no overload")
    return problems + (["below the target"] if rate < TARGET * peak else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=16, help="for each of the three loads")
    seconds = parser.parse_args().seconds
    limits = {"replicas": REPLICAS, "max_running": MAX_RUNNING, "max_queued": MAX_QUEUED}
    # Drafts improve as answers pile up, which would flatter the load that comes last.
    with serve_run(None, **limits, kv_cache_tokens=4096, speculation=False) as server:
        problems = asyncio.run(run(server, seconds))
    if problems:
        sys.exit("\n".join(f"FAILED: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
