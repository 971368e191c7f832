"""Heavy but legal requests, all at once beside a steady stream. `benchmarks.limits` runs it."""

import asyncio
import json
import resource
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import aiohttp
import psutil

from benchmarks.server import Server

MIB = 2**20
MAX_PAUSE_SECONDS, MAX_GROWTH_MIB = 1, 300
CAP_MIB = 1024  # of further memory that an ingress may even reserve: the kernel refuses it more
SECONDS = 600

Case = tuple[str, str, bytes, float]  # name, path, body, the seconds after which its client leaves


def cases() -> Iterator[Case]:
    def times(count: int, name: str, path: str, body: Any, patience: float = SECONDS) -> list[Case]:
        return [(name, path, json.dumps(body).encode(), patience)] * count

    text = "/v1/completions"
    yield from times(64, "n=128", text, {"prompt": "Hi", "n": 128, "max_tokens": 1})
    yield from times(5, "2.5 MB of spaces", "/tokenize", {"prompt": " " * 2_500_000}, 0.5)
    yield from times(5, "2 MB of spaces, left", "/tokenize", {"prompt": " " * 2_000_000}, 0.5)
    yield from times(5, "1 MB of words", "/tokenize", {"prompt": "word " * 200_000})
    yield from times(1, "30 MB of dashes", "/tokenize", {"prompt": "-" * 30_000_000})
    echo = {"prompt": "word " * 1500, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    yield from times(2, "echo with log-probabilities", text, echo)
    scored = {"prompt": "Hi", "n": 32, "logprobs": 20, "max_tokens": 64, "ignore_eos": True}
    yield from times(1, "generated log-probabilities", text, scored)
    for number in range(8):
        names = {f"field {number} {n}": {"type": "string", "maxLength": 20} for n in range(900)}
        schema = {"type": "json_schema", "json_schema": {"schema": {"properties": names}}}
        body = {"prompt": "Hi", "max_tokens": 2, "response_format": schema}
        yield from times(1, "a large grammar", text, body)


class Watch:
    """What the other users of the server see meanwhile."""

    def __init__(self, session: aiohttp.ClientSession, ingresses: list[psutil.Process]) -> None:
        self._session, self._ingresses = session, ingresses
        self.is_streaming = asyncio.Event()
        self.longest_pause = self.peak_mib = 0.0
        self.health: Counter[int] = Counter()

    async def stream(self) -> None:
        body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": True}
        while True:
            async with self._session.post("/v1/completions", json=body) as reply:
                reply.raise_for_status()
                last = time.monotonic()
                async for line in reply.content:
                    assert b'"error"' not in line[:20], line
                    now = time.monotonic()
                    self.longest_pause, last = max(self.longest_pause, now - last), now
                    self.is_streaming.set()

    async def probe(self) -> None:
        while True:
            async with self._session.get("/health") as reply:
                self.health[reply.status] += 1
            await asyncio.sleep(0.25)

    async def weigh(self) -> None:
        while True:
            self.peak_mib = max(self.peak_mib, self.resident_mib())
            await asyncio.sleep(0.02)

    def resident_mib(self) -> float:
        return max(process.memory_info().rss for process in self._ingresses) / MIB


async def send(session: aiohttp.ClientSession, case: Case) -> tuple[str, int | str]:
    name, path, body, patience = case
    headers = {"content-type": "application/json"}
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(patience),
            session.post(path, data=body, headers=headers) as reply,
        ):
            async for _ in reply.content.iter_any():
                pass
            return name, reply.status
    return name, "left" if patience < SECONDS else "timed out"


async def press(server: Server, ingresses: list[psutil.Process]) -> bool:
    connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    heavy = list(cases())
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=patient) as session:
        watch = Watch(session, ingresses)
        before = watch.resident_mib()
        async with asyncio.TaskGroup() as group:
            watchers = [
                group.create_task(job()) for job in (watch.stream, watch.probe, watch.weigh)
            ]
            await watch.is_streaming.wait()
            began = time.monotonic()
            outcomes = Counter(await asyncio.gather(*(send(session, case) for case in heavy)))
            for watcher in watchers:
                watcher.cancel()
    for (name, status), count in outcomes.items():
        print(f"{name:28} {count:3} x {status}")
    growth, failovers = watch.peak_mib - before, server.metric("failovers_total")
    print(
        f"In {time.monotonic() - began:.0f} s: longest pause {watch.longest_pause:.2f} s, "
        f"ingress {growth:+.0f} MiB, /health {dict(watch.health)}, {failovers:.0f} failovers"
    )
    return (
        all(status in (200, 400, 429, "left") for _, status in outcomes)
        and watch.longest_pause < MAX_PAUSE_SECONDS
        and growth < MAX_GROWTH_MIB
        and (set(watch.health), failovers) == ({200}, 0)
    )


def survives_pressure(server: Server) -> bool:
    ingresses = server.ingresses()
    for process in ingresses:
        cap = process.memory_info().data + CAP_MIB * MIB
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))
    return asyncio.run(press(server, ingresses))
