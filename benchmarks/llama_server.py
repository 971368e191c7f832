"""Agent dialogues over HTTP, beside llama.cpp's server.

python -m benchmarks.llama_server DATA --llama-server PATH --gguf FILE

Both serve the same file, and sample at their default temperature. They race twice: with speculation
off in both, and with it on in both.
"""

import argparse
import asyncio
import shlex
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from benchmarks.llama_cpp import HUGE_PAGES
from benchmarks.server import Server, free_port, run_server, serve_run
from deployments.replay.bench import Json, Workload, replay
from deployments.replay.readers import read_dialogues
from deployments.startup.machine import count_cores

SLOT_TOKENS = 8192  # The model's whole context.
WARM_UP = [{"messages": [{"role": "user", "content": word}]} for word in ("alpha", "bravo")]


def start_peer(binary: Path, gguf: Path, slots: int, flags: str) -> AbstractContextManager[Server]:
    port, threads = free_port(), count_cores()
    options = (
        f"--host 127.0.0.1 --port {port} --offline --no-webui --threads {threads} "
        f"--parallel {slots} --ctx-size {slots * SLOT_TOKENS} {flags}"
    )
    return run_server([binary, "--model", gguf, *shlex.split(options)], port, HUGE_PAGES)


def measure(name: str, server: Server, dialogues: Sequence[Json], workload: Workload) -> float:
    """Print a row, and return the wall time."""
    asyncio.run(replay(server.url, WARM_UP, replace(workload, max_tokens=4)))
    began = time.perf_counter()
    outcome = asyncio.run(replay(server.url, dialogues, workload))
    seconds = time.perf_counter() - began
    if outcome.failures:
        raise SystemExit(f"{name} failed: {dict(outcome.failures)}")
    samples = outcome.samples
    prompt, output = sum(s.prompt_tokens for s in samples), sum(s.output_tokens for s in samples)
    cached = sum(s.cached_tokens for s in samples) / prompt
    print(
        f"| {name} | {seconds:.1f} | {len(samples)} | {prompt} | {cached:.1%} | {output} |",
        flush=True,
    )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument(
        "--flags",
        nargs="+",
        default=["--flash-attn on", "--flash-attn off"],
        help="sets of llama-server's options, each quoted: the fastest set counts",
    )
    parser.add_argument("--speculation", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument("--dialogues", type=int, default=8)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=32)
    args = parser.parse_args()
    for path in (args.data, args.llama_server, args.gguf):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    dialogues = read_dialogues(args.data)[: args.dialogues]
    workload = Workload(
        args.dialogues,
        args.turns,
        args.max_tokens,
        ignore_eos=True,
        flatten_tools=True,
        is_greedy=False,
    )
    print("| Server | Seconds | Requests | Prompt tokens | Cached | Output tokens |")
    print("|---|---|---|---|---|---|")
    binary, gguf, ratios = args.llama_server.absolute(), args.gguf.absolute(), {}
    for speculation in args.speculation:
        seconds, more = [], " --spec-default" if speculation == "on" else ""
        for flags in args.flags:
            with start_peer(binary, gguf, args.dialogues, flags + more) as server:
                seconds.append(measure(f"llama-server {flags}{more}", server, dialogues, workload))
        with serve_run(model=gguf, speculation=speculation) as server:
            ours = measure(f"warmslot, speculation {speculation}", server, dialogues, workload)
        ratios[speculation] = min(seconds) / ours
    for speculation, ratio in ratios.items():
        print(f"\nWith speculation {speculation}, warmslot is {ratio:.2f} times as fast.")


if __name__ == "__main__":
    main()
