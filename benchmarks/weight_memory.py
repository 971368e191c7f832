"""What do two replicas pay for a model's weights? It takes Linux.

python -m benchmarks.weight_memory SMALL.gguf LARGE.gguf

Python, torch and Ray take the same memory whatever the model. So what the whole server grows by,
from the small file to the large one, is all weights, wherever a copy of them may be.
"""

import argparse
from pathlib import Path

from benchmarks.server import serve_run

MIB = 2**20


def measure(gguf: Path) -> int:
    """Print a row, and return the server's bytes. A shared page is split among its users."""
    settings = {"replicas": 2, "routing": "round-robin", "kv_cache_tokens": 256, "ram_cache": 0}
    with serve_run(None, model=gguf.absolute(), **settings) as server:
        for _ in range(2):
            server.complete("Hello").raise_for_status()
        maps = [each for process in server.processes() for each in process.memory_maps()]
    packed = sum(each.pss for each in maps if each.path.startswith("/memfd:warmslot"))
    total, size = sum(each.pss for each in maps), gguf.stat().st_size
    print(
        f"| {gguf.stem} | {size / MIB:.0f} | {packed / MIB:.0f} | {total / MIB:.0f} |", flush=True
    )
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, nargs=2)
    files = parser.parse_args().gguf
    for path in files:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    print("| MiB | File | Packed weights | Whole server |\n|---|---|---|---|")
    small, large = map(measure, files)
    ratio = (large - small) / (files[1].stat().st_size - files[0].stat().st_size)
    print(f"\nThe server grows by {ratio:.2f} times what the file does.")


if __name__ == "__main__":
    main()
