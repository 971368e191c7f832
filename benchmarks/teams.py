"""What teams get under pressure: python -m benchmarks.teams [key=value …]

A quiet team holds conversations, first alone and then beside a team that offers ten times what the
server can do. Then two busy teams with the weights 2 and 1 compete.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import aiohttp

from benchmarks.server import Server, serve_run

WEIGHTS = {"quiet": 1, "flood": 1, "heavy": 2, "light": 1}  # A team's key is its name.
# The cache is small, so that the flood would soon push the conversations out of it.
SETTINGS = {"replicas": 1, "threads": 1, "kv_cache_tokens": 8192, "ram_cache": 0, "max_queued": 128}
CONVERSATIONS, TURNS, TURN_TOKENS, THINK_SECONDS = 6, 5, 96, (6, 14)
OVERLOAD, BUSY_CLIENTS = 10, 48


class Work(NamedTuple):
    prompt_tokens: int
    answer_tokens: int


WORKS = {"prompts": Work(400, 16), "answers": Work(32, 96)}


class Traffic:
    def __init__(self, server: Server, session: aiohttp.ClientSession, seconds: float) -> None:
        self._server, self._session, self._seconds = server, session, seconds
        self._rng = random.Random(0)
        self.statuses = Counter[tuple[str, int]]()

    async def converse(self, team: str) -> tuple[float, float]:
        """Return the median seconds to the first token, and the hit rate."""

        async def conversation(pauses: random.Random) -> None:
            prompt: list[int] = []
            for _ in range(TURNS):
                await asyncio.sleep(pauses.uniform(*THINK_SECONDS))
                prompt += self._tokens(TURN_TOKENS)
                seconds, num_cached = await self._complete(team, prompt, 8)
                turns.append((seconds, num_cached, len(prompt)))

        turns: list[tuple[float, int, int]] = []
        await asyncio.gather(*(conversation(random.Random(n)) for n in range(CONVERSATIONS)))
        seconds, cached, total = zip(*turns, strict=True)
        return median(seconds), sum(cached) / sum(total)

    async def flood(self, team: str, work: Work, per_second: float) -> None:
        async with asyncio.TaskGroup() as requests:
            due = time.monotonic()
            while True:
                requests.create_task(self._ask(team, work))
                due += self._rng.expovariate(per_second)
                await asyncio.sleep(due - time.monotonic())

    async def keep_busy(self, team: str, work: Work) -> None:
        async def client() -> None:
            while True:
                await self._ask(team, work)

        await asyncio.gather(*(client() for _ in range(BUSY_CLIENTS)))

    async def rates(self, works: dict[str, Work]) -> list[tuple[float, float]]:
        """Keep teams busy. Return each one's requests and computing seconds in a second."""
        async with self.meanwhile(*(self.keep_busy(*each) for each in works.items())):
            await asyncio.sleep(self._seconds / 3)
            began, before = time.monotonic(), await asyncio.to_thread(self._used, works)
            await asyncio.sleep(self._seconds)
            seconds, after = time.monotonic() - began, await asyncio.to_thread(self._used, works)
        pairs = zip(after, before, strict=True)
        return [((a[0] - b[0]) / seconds, (a[1] - b[1]) / seconds) for a, b in pairs]

    @asynccontextmanager
    async def meanwhile(self, *loads: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        running = asyncio.gather(*loads)
        try:
            yield
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            await asyncio.sleep(1)
            self._server.http.delete("/cache").raise_for_status()

    def _used(self, works: dict[str, Work]) -> list[tuple[float, float]]:
        """Count requests by their tokens, so that those under way blur nothing."""
        metric = self._server.metric
        return [
            (
                metric("team_tokens_total", team=team) / sum(work),
                metric("team_compute_seconds_total", team=team),
            )
            for team, work in works.items()
        ]

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(100, 40_000), k=count)

    async def _ask(self, team: str, work: Work) -> None:
        await self._complete(team, self._tokens(work.prompt_tokens), work.answer_tokens)

    async def _complete(self, team: str, prompt: list[int], count: int) -> tuple[float, int]:
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        began, headers = time.monotonic(), {"x-api-key": team}
        async with self._session.post(
            "/v1/completions", json=body | stream, headers=headers
        ) as got:
            self.statuses[team, got.status] += 1
            first = await got.content.readany()
            seconds, text = time.monotonic() - began, first + await got.read()
        if got.status != 200:
            return float("inf"), 0
        usage = json.loads(text.split(b"\n\n")[-3].removeprefix(b"data: "))["usage"]
        return seconds, usage["prompt_tokens_details"]["cached_tokens"]


async def isolation(traffic: Traffic, capacity: dict[str, float]) -> list[str]:
    problems = []
    async with traffic.meanwhile():
        alone_s, alone_hits = await traffic.converse("quiet")
    print(f"Alone: first token in {alone_s:.3f} s, hit rate {alone_hits:.3f}", flush=True)
    for name, work in WORKS.items():
        async with traffic.meanwhile(traffic.flood("flood", work, OVERLOAD * capacity[name])):
            seconds, hits = await traffic.converse("quiet")
        ratio = seconds / alone_s
        print(f"Beside a flood of {name}: {ratio:.2f} times that, hit rate {hits:.3f}", flush=True)
        if ratio > 2 or hits < alone_hits - 0.1:
            problems.append(f"a flood of {name} hurt the quiet team")
    if not traffic.statuses["flood", 429]:
        problems.append("nothing was refused, so this was no overload")
    return problems


async def weights(traffic: Traffic, capacity: dict[str, float]) -> list[str]:
    problems = []
    for names in ("prompts", "prompts"), ("answers", "answers"), ("answers", "prompts"):
        rates = await traffic.rates({"heavy": WORKS[names[0]], "light": WORKS[names[1]]})
        # The share of the server that each would need for its rate, if it were alone.
        shares = [rate / capacity[name] for (rate, _), name in zip(rates, names, strict=True)]
        print(
            f"Weight 2 with {names[0]}, 1 with {names[1]}: {shares[0]:.2f} and {shares[1]:.2f} of "
            f"their rates alone, a ratio of {shares[0] / shares[1]:.2f}. "
            f"By the server's own count it is {rates[0][1] / rates[1][1]:.2f}.",
            flush=True,
        )
        if abs(shares[0] / shares[1] / 2 - 1) > 0.15:
            problems.append(f"the shares of {' and '.join(names)} are off")
    return problems


async def run(server: Server, options: argparse.Namespace) -> list[str]:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(server.url, connector=connector) as session:
        traffic, capacity = Traffic(server, session, options.seconds), {}
        for name, work in WORKS.items():
            [(capacity[name], _)] = await traffic.rates({"flood": work})
            print(f"Capacity for {name}: {capacity[name]:.2f} requests/s", flush=True)
        problems = []
        if options.only != "weights":
            problems += await isolation(traffic, capacity)
        if options.only != "isolation":
            problems += await weights(traffic, capacity)
    failed = [each for each in traffic.statuses if each[1] != 200 and each != ("flood", 429)]
    return problems + [f"{team} got a {status}" for team, status in failed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="of the server")
    parser.add_argument("--seconds", type=float, default=60, help="for which each rate is measured")
    parser.add_argument("--only", choices=["isolation", "weights"])
    options = parser.parse_args()
    settings = SETTINGS | dict(each.split("=", 1) for each in options.settings)
    with tempfile.TemporaryDirectory() as folder:
        teams = {name: {"key": name, "weight": weight} for name, weight in WEIGHTS.items()}
        (file := Path(folder, "teams.yaml")).write_text(json.dumps(teams))
        keys = {"WARMSLOT_TEAMS_FILE": str(file), "WARMSLOT_ADMIN_KEY": "operator"}
        # Drafts improve as answers pile up, which would flatter the load that comes last.
        with serve_run(keys, speculation=False, log_requests=False, **settings) as server:
            server.http.headers["x-api-key"] = "operator"
            problems = asyncio.run(run(server, options))
    if problems:
        sys.exit("\n".join(f"FAILED: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
