"""What can a client do to the server, and to other clients? `python -m benchmarks.limits`

First each limit must be refused within a second. Then heavy but legal requests run all at once,
beside a steady stream. Arguments are settings.
"""

import json
import select
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat

import psutil

from benchmarks.pressure import survives_pressure
from benchmarks.server import Server, serve_run

MIB = 2**20
MAX_SECONDS, MAX_GROWTH_MIB = 1, 256

Case = tuple[str, str, str, Iterator[bytes]]  # name, path, the header that frames the body, body


def cases() -> Iterator[Case]:
    path, blanks = "/v1/completions", b" " * MIB
    yield "1 GiB, declared", path, f"content-length: {1024 * MIB}", repeat(blanks, 1024)
    chunk = b"%x\r\n%b\r\n" % (MIB, blanks)
    yield "1 GiB, chunked", path, "transfer-encoding: chunked", repeat(chunk, 1024)
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": "a" * MIB}}}
    fields: dict[str, dict[str, object]] = {
        "8 million lists": {"prompt": [[]] * 8 * MIB},
        "8 million tokens": {"prompt": [1] * 8 * MIB},
        "30 MiB of text": {"prompt": "a b " * (30 * MIB // 4)},
        "2.5 MB of spaces": {"prompt": " " * 2_500_000},
        "30 MB of dashes": {"prompt": "-" * 30_000_000},
        "100,000 prompts": {"prompt": ["a"] * 100_000},
        "100,000 messages": {"messages": [{"role": "user", "content": "a"}] * 100_000},
        "n of a million": {"n": MIB},
        "a million stop strings": {"stop": ["a"] * MIB},
        "1 MiB of schema": {"response_format": schema},
    }
    bodies = {name: json.dumps({"prompt": "a"} | extra) for name, extra in fields.items()}
    for name, body in (bodies | {"100,000 levels": "[" * 100_000}).items():
        route = "/v1/chat/completions" if "messages" in name else path
        yield name, route, f"content-length: {len(body)}", iter([body.encode()])


def refusal(port: int, path: str, framing: str, body: Iterator[bytes]) -> tuple[int, float]:
    """Send until the server answers. Return its status, and the seconds from the first byte."""
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        start = time.perf_counter()
        connection.sendall(f"{head}{framing}\r\n\r\n".encode())
        for piece in body:
            if select.select([connection], [], [], 0)[0]:
                break
            connection.sendall(piece)
        return int(connection.recv(1024).split()[1]), time.perf_counter() - start


def resident_mib(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / MIB


def peak_mib(processes: list[psutil.Process], done: threading.Event) -> float:
    peak = resident_mib(processes)
    while not done.wait(0.01):
        peak = max(peak, resident_mib(processes))
    return peak


def measure(server: Server, case: Case) -> bool:
    processes, done = server.processes(), threading.Event()
    before = resident_mib(processes)
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_mib, processes, done)
        try:
            status, seconds = refusal(server.port, *case[1:])
        finally:
            done.set()
    growth = peak.result() - before
    print(f"{case[0]:24} {status} {seconds:6.2f} s {growth:+6.0f} MiB", flush=True)
    return status in (400, 413) and seconds <= MAX_SECONDS and growth <= MAX_GROWTH_MIB


def main() -> None:
    given = dict(argument.split("=", 1) for argument in sys.argv[1:])
    with serve_run(
        None, **({"kv_cache_tokens": "32768", "log_requests": "false"} | given)
    ) as server:
        server.complete("Hello").raise_for_status()
        passed = [measure(server, case) for case in cases()]
        has_survived = survives_pressure(server)
        server.complete("Hello").raise_for_status()
    if not has_survived:
        sys.exit("The heavy requests were too much for the server.")
    if not all(passed):
        sys.exit(f"Not every limit was refused within {MAX_SECONDS} s and {MAX_GROWTH_MIB} MiB.")


if __name__ == "__main__":
    main()
