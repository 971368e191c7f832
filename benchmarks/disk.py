"""What the disk tier costs as its folder grows: python -m benchmarks.disk

The chunks are tiny, so that only the bookkeeping shows. A million still take 4 GB while it runs.
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from cache.bookkeeping import Bookkeeping
from cache.chunks import Chunk
from cache.tiers.chunk_file import HEADER_BYTES, ChunkName, write_chunk
from cache.tiers.disk import DiskTier
from cache.tiers.folder_index import INDEX_FILE
from cache.tiers.interface import ChunkSpec
from deployments.prometheus import Metrics
from deployments.replica.tier_metrics import TierMetrics

SPEC = ChunkSpec(bytes(32), 16, 4)
PAYLOAD = memoryview(bytes(SPEC.num_bytes))
FILE_BYTES = HEADER_BYTES + SPEC.num_bytes
ROUNDS, SAVES = 15, 200
RNG = random.Random(0)


def fill(folder: Path, num_chunks: int) -> None:
    """Write the files alone, without an index, last used at random times of the past day."""
    folder.mkdir()
    for _ in range(num_chunks):
        name = ChunkName(SPEC.fingerprint[:8].hex(), RNG.randbytes(32), 0)
        descriptor = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o600)
        write_chunk(descriptor, SPEC.fingerprint, name.key, SPEC.chunk_size, PAYLOAD)
        os.utime(descriptor, (time.time() - 60 - RNG.random() * 86400,) * 2)
        os.close(descriptor)


def open_tier(folder: Path, num_chunks: int) -> DiskTier:
    books = Bookkeeping()
    observer = TierMetrics(Metrics(), books, 1)
    return DiskTier(folder, num_chunks * FILE_BYTES, SPEC, books.lock, books.log, observer)


def time_start(folder: Path, num_chunks: int) -> list[float]:
    """Return the seconds until the constructor returns, all keys are known, and the scan ends."""
    began = time.monotonic()
    with closing(open_tier(folder, num_chunks)) as tier:
        moments = [time.monotonic()]
        while len(tier.keys) < num_chunks:
            time.sleep(0.05)
        moments.append(time.monotonic())
        tier.flush()
        moments.append(time.monotonic())
    return [moment - began for moment in moments]


def save(tiers: Sequence[DiskTier]) -> None:
    """The folder is full, so each save evicts. The replicas take turns."""
    for number in range(SAVES):
        tier, key = tiers[number % len(tiers)], RNG.randbytes(32)
        tier.write(Chunk(0, [key], None, SPEC.chunk_size), PAYLOAD, time.monotonic()).result()
        assert key in tier.keys


def touch(tier: DiskTier, keys: Sequence[bytes]) -> None:
    for key in keys:
        tier.touch([(key, time.monotonic())])
    tier.flush()


def cpu_ms(action: Callable[..., None], *arguments: object) -> float:
    """Count all threads, in the kernel too."""
    began = time.process_time()
    action(*arguments)
    return 1000 * (time.process_time() - began) / SAVES


def report_costs(folders: dict[int, Path]) -> None:
    with ExitStack() as stack:
        pairs = {
            size: [stack.enter_context(closing(open_tier(folder, size))) for _ in range(2)]
            for size, folder in folders.items()
        }
        rounds: dict[int, list[list[float]]] = {size: [] for size in folders}
        for _ in range(ROUNDS):  # The sizes take turns, so that a busy machine slows all alike.
            for size, pair in pairs.items():
                for tier in pair:
                    tier.flush()
                used = RNG.sample(list(pair[0].keys), SAVES)
                costs = [cpu_ms(touch, pair[0], used), cpu_ms(save, pair[:1]), cpu_ms(save, pair)]
                rounds[size].append(costs)
    medians = {size: list(map(median, zip(*rounds[size], strict=True))) for size in folders}
    print("Median ms of CPU")
    print("   chunks     touch  save and evict  the same, by two replicas in turn")
    for size, (touching, alone, shared) in medians.items():
        print(f"{size:9} {touching:9.3f} {alone:15.3f} {shared:34.3f}")
    ratios = [max(column) / min(column) for column in zip(*medians.values(), strict=True)]
    print("max / min {:9.2f} {:15.2f} {:34.2f}".format(*ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--dir", help="a folder on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="warmslot-disk-", dir=options.dir) as root:
        folders = {size: Path(root, str(size)) for size in options.chunks}
        print("Seconds from the start")
        print("   chunks  index  constructor  all known  all checked  index bytes a chunk")
        for size, folder in folders.items():
            fill(folder, size)
            for has_index in ("no", "yes"):
                opened, known, checked = time_start(folder, size)
                index_bytes = (folder / INDEX_FILE).stat().st_size / size
                times = f"{opened:12.2f} {known:10.2f} {checked:12.2f}"
                print(f"{size:9} {has_index:>6} {times} {index_bytes:20.0f}", flush=True)
        report_costs(folders)


if __name__ == "__main__":
    main()
