"""The CPU that a streamed token costs outside the engines: python -m benchmarks.streaming"""

import argparse
import asyncio
import json
import time
from collections import Counter

import httpx
import psutil

from benchmarks.server import Server, role, serve_run

IDLE_SECONDS = 5
# With one thread and no tier to copy chunks to, a replica's engine is its step loop alone.
# Without speculation a step gives each stream one token, which is the dearest way to stream.
SETTINGS = {"replicas": 2, "threads": 1, "ram_cache": 0, "speculation": False}


class Meter:
    """The CPU time that a server's processes have used since this was made."""

    def __init__(self, server: Server) -> None:
        self._processes = [psutil.Process(server.process.pid), *server.processes()]
        self._before = {process: _read(process) for process in self._processes}

    def seconds(self, *, less_engines: bool) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for process in self._processes:
            (total, threads), (total_before, threads_before) = _read(process), self._before[process]
            name, used = role(process), total - total_before
            if less_engines and name == "Replica":
                step_loop = max(now - threads_before.get(tid, 0) for tid, now in threads.items())
                assert step_loop > used / 2, "no thread stands out as the step loop"
                used -= step_loop
            by_name[name] = by_name.get(name, 0) + used
        return by_name


def _read(process: psutil.Process) -> tuple[float, dict[int, float]]:
    threads = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
    times = process.cpu_times()
    return times.user + times.system, threads


async def stream_all(url: str, streams: int, tokens: int) -> Counter[str]:
    """Run chats side by side from start to end, and count their tokens and chunks of text."""
    counts: Counter[str] = Counter()

    async def chat(number: int) -> None:
        body = {
            "messages": [{"role": "user", "content": f"Tell a long story about {number} cats."}],
            "max_tokens": tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with http.stream("POST", "/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    counts["tokens"] += (chunk["usage"] or {}).get("completion_tokens", 0)
                    counts["chunks"] += sum(
                        bool(c["delta"].get("content")) for c in chunk["choices"]
                    )

    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as http:
        await asyncio.gather(*map(chat, range(streams)))
    assert counts["tokens"] == streams * tokens, "some answers were cut short"
    return counts


def measure(server: Server, streams: int, tokens: int) -> None:
    asyncio.run(stream_all(server.url, streams, 2))  # First requests import and compile things.
    meter = Meter(server)
    time.sleep(IDLE_SECONDS)
    idle = meter.seconds(less_engines=False)
    meter, began = Meter(server), time.perf_counter()
    counts = asyncio.run(stream_all(server.url, streams, tokens))
    busy, wall = meter.seconds(less_engines=True), time.perf_counter() - began
    busy["all"], idle["all"] = sum(busy.values()), sum(idle.values())
    print(
        f"{streams} streams of {tokens} tokens: {counts['tokens'] / wall:.0f} tokens a second, "
        f"{counts['tokens'] / counts['chunks']:.2f} tokens a chunk\n"
        f"{'Process':<18}{'µs a token':>12}{'Idle, % of a core':>20}"
    )
    for name in sorted(busy, key=busy.__getitem__):
        cost, share = busy[name] / counts["tokens"] * 1e6, idle[name] / IDLE_SECONDS * 100
        print(f"{name:<18}{cost:>12.0f}{share:>20.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="in each answer")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for the server")
    args = parser.parse_args()
    settings = SETTINGS | dict(setting.split("=", 1) for setting in args.settings)
    with serve_run(None, **settings) as server:
        measure(server, args.streams, args.tokens)


if __name__ == "__main__":
    main()
