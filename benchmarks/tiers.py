"""What a restore saves, and what saving costs, over HTTP: python -m benchmarks.tiers"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.server import Server, cached_tokens, serve_run

PREFIX = 2048
TIER_BYTES = 48 * 2**20
COMMON = {"kv_cache_tokens": 4096, "threads": 1}


def prompt(seed: int, length: int = PREFIX + 1) -> list[int]:
    return random.Random(seed).choices(range(100, 40_000), k=length)


def timed(server: Server, tokens: list[int]) -> tuple[float, int, str]:
    began = time.perf_counter()
    response = server.complete(tokens).raise_for_status()
    seconds = time.perf_counter() - began
    return seconds, cached_tokens(response), response.headers["x-warmslot-replica"]


def report(server: Server, source: str, cold: float, warm: float) -> None:
    assert server.metric("prompt_tokens_total", source=source) == PREFIX
    print(f"{source:5} cold {cold:.2f} s, restored {warm:.3f} s: {warm / cold:.3f}", flush=True)


def from_tier(source: str, folder: Path) -> None:
    sizes = {"ram_cache": 0, "disk_cache": 0} | {f"{source}_cache": "1GiB"}
    with serve_run(None, replicas=1, slots=0, disk_cache_dir=folder, **sizes, **COMMON) as server:
        cold, _, _ = timed(server, prompt(0))
        for seed in range(1, 9):  # Push it off the device.
            server.complete(prompt(seed, 512))
        for path in folder.glob("*.wskv"):  # And out of the page cache.
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        report(server, source, cold, timed(server, prompt(0))[0])


def from_peer() -> None:
    with serve_run(None, replicas=2, **COMMON) as server, ExitStack() as streams:
        cold, _, home = timed(server, prompt(0))
        body = {"prompt": prompt(0), "max_tokens": 600, "ignore_eos": True, "stream": True}
        for _ in range(20):  # Crowd its home until the router gives way.
            warm, _, replica = timed(server, prompt(0))
            if replica != home:
                break
            streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))
        report(server, "peer", cold, warm)


def cost_of_saving(folder: Path) -> None:
    """Write ten times the tiers' size with no reuse, in turn with a server that has no tiers."""
    tiers = {"ram_cache": TIER_BYTES, "disk_cache": TIER_BYTES, "disk_cache_dir": folder}
    with (
        serve_run(None, replicas=1, ram_cache=0, **COMMON) as plain,
        serve_run(None, replicas=1, **tiers, **COMMON) as saving,
    ):
        replicas = [psutil.Process(server.replicas()[0]["pid"]) for server in (plain, saving)]
        cpu = [-sum(replica.cpu_times()[:2]) for replica in replicas]
        wall, seed = [0.0, 0.0], 0
        while (
            saving.metric("kv_evictions_total", tier="disk") < 10 * _blocks_held(folder) or not seed
        ):
            seed += 1
            for n, server in enumerate((plain, saving)):
                wall[n] += timed(server, prompt(seed, 1025))[0]
        cpu = [spent + sum(r.cpu_times()[:2]) for spent, r in zip(cpu, replicas, strict=True)]
        extra = replicas[1].memory_info().rss - replicas[0].memory_info().rss
        on_disk = sum(path.stat().st_size for path in folder.glob("*.wskv*"))
    print(f"throughput, saving: {wall[0] / wall[1]:.3f} by wall time, {cpu[0] / cpu[1]:.3f} by CPU")
    print(f"MiB: limit {TIER_BYTES >> 20}, more resident {extra >> 20}, disk {on_disk >> 20}")


def _blocks_held(folder: Path) -> int:
    return len(list(folder.glob("*.wskv"))) * 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["ram", "disk", "peer", "saving"], nargs="+")
    parts: dict[str, Callable[[Path], None]] = {
        "ram": partial(from_tier, "ram"),
        "disk": partial(from_tier, "disk"),
        "peer": lambda folder: from_peer(),
        "saving": cost_of_saving,
    }
    for name in parser.parse_args().only or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
