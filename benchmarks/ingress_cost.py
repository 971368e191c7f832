"""The CPU that a turn, a streamed token and a short request cost outside the model.

python -m benchmarks.ingress_cost [--release CHECKOUT] [--vllm PROGRAM] [--behind proxy haproxy]

A cell has the time of the ingress, of the replica, and of its step loop, which schedules but only
pretends to compute. Of vLLM it has the API process alone. A proxy's time counts as the ingress's.
"""

import argparse
import asyncio
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from benchmarks.pretend import FRONTS, MAX_RUNNING, Pretend, chat_body, history
from benchmarks.server import Server, role

CHAT = "/v1/chat/completions"
PARTS = "ingress", "replica", "step-loop"
CACHED_TOKENS, TURNS = 100_000, 30
STREAM_SECONDS = 10
SHORT_REQUESTS, SHORT_AT_ONCE, SHORT_TOKENS = 1024, 16, 4


def read_cpu(server: Server) -> Counter[str]:
    """Return the nanoseconds that each part has used so far."""
    parts = {}
    for process in server.processes():
        if role(process) in ("Ingress", "Replica"):
            parts[process] = role(process).lower()
        elif "proxy" in process.name().lower():
            parts[process] = "ingress"
    used: Counter[str] = Counter()
    for process, part in (parts or {psutil.Process(server.process.pid): "ingress"}).items():
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with suppress(OSError):  # It has just ended.
                name = (thread / "comm").read_text().strip()
                nanoseconds = int((thread / "schedstat").read_text().split()[0])
                used[name if name in PARTS else part] += nanoseconds
    return used


def each(before: Counter[str], after: Counter[str], count: float, unit: float) -> list[float]:
    return [(after[part] - before[part]) / count / unit for part in PARTS]


async def turns(server: Server, http: aiohttp.ClientSession, pretend: Pretend) -> list[float]:
    texts = pretend.texts(seed=0)
    messages = history(texts, CACHED_TOKENS)
    for turn in range(-2, TURNS):
        if not turn:
            before = read_cpu(server)
        messages.append({"role": "user", "content": next(texts)})
        async with http.post(CHAT, json=chat_body(messages, SHORT_TOKENS)) as response:
            reply = await response.json()
        assert reply["usage"]["prompt_tokens"] > CACHED_TOKENS
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return each(before, read_cpu(server), TURNS, 1e6)


async def short_requests(server: Server, http: aiohttp.ClientSession) -> list[float]:
    async def ask(numbers: range) -> None:
        for number in numbers:
            question = {"role": "user", "content": f"What is the square of {number}?"}
            async with http.post(CHAT, json=chat_body([question], SHORT_TOKENS)) as response:
                await response.read()

    await asyncio.gather(*(ask(range(-4, 0)) for _ in range(SHORT_AT_ONCE)))
    before, shares = read_cpu(server), range(SHORT_AT_ONCE)
    await asyncio.gather(*(ask(range(n, SHORT_REQUESTS, SHORT_AT_ONCE)) for n in shares))
    return each(before, read_cpu(server), SHORT_REQUESTS, 1e6)


async def streams(server: Server, http: aiohttp.ClientSession) -> tuple[list[float], str]:
    """Measure only while all run. Also say how the tokens came."""
    events: Counter[int] = Counter()

    async def stream(number: int) -> None:
        question = {"role": "user", "content": f"Tell a long story about {number} cats."}
        async with http.post(CHAT, json=chat_body([question], 800, stream=True)) as response:
            async for data in response.content.iter_any():
                events[number] += data.count(b"data: ")

    def count_tokens() -> float:
        names = "warmslot_generated_tokens_total", "vllm:generation_tokens_total"
        return sum(sample.value for sample in server.samples() if sample.name in names)

    tasks = [asyncio.create_task(stream(number)) for number in range(MAX_RUNNING)]
    while len(events) < MAX_RUNNING or min(events.values()) < 5:
        assert not any(task.done() for task in tasks), "a stream has ended early"
        await asyncio.sleep(0.5)
    first, num_events = await asyncio.to_thread(count_tokens), -events.total()
    before = read_cpu(server)
    await asyncio.sleep(STREAM_SECONDS)
    after, num_events = read_cpu(server), num_events + events.total()
    num_tokens = await asyncio.to_thread(count_tokens) - first
    assert not any(task.done() for task in tasks), "a stream has ended early"
    for task in tasks:
        task.cancel()
    pace = f"{num_tokens / STREAM_SECONDS:.0f}, {num_tokens / num_events:.2f}"
    return each(before, after, num_tokens, 1e3), pace


async def measure(name: str, server: Server, pretend: Pretend) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(600)
    async with aiohttp.ClientSession(
        server.url, connector=connector, timeout=timeout, raise_for_status=True
    ) as http:
        turn, short = await turns(server, http, pretend), await short_requests(server, http)
        token, pace = await streams(server, http)
    cells = [" + ".join(f"{part:.3g}" for part in row if part) for row in (turn, short, token)]
    print(f"| {name} | {' | '.join(cells)} | {pace} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--vllm", type=Path, help="the program `vllm`, with the CPU plugin")
    parser.add_argument("--behind", nargs="+", choices=FRONTS, default=[])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        pretend = Pretend(Path(folder))
        servers: dict[str, Callable[[], AbstractContextManager[Server]]] = {
            "warmslot": pretend.serve
        }
        if args.release:
            servers["the release"] = partial(pretend.serve, args.release.absolute())
        if args.vllm:
            servers["vLLM"] = partial(pretend.serve_vllm, args.vllm.absolute())
        servers |= {f"behind {name}": partial(pretend.serve_behind, name) for name in args.behind}
        print(f"Each cell is {' + '.join(PARTS)}.\n")
        print("| Server | A turn, ms | A request, ms | A token, µs | Tokens: a second, an event |")
        print("|---|---|---|---|---|")
        for name, start in servers.items():
            with start() as server:
                asyncio.run(measure(name, server, pretend))


if __name__ == "__main__":
    main()
