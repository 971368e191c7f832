"""Two processes share a folder, and are killed again and again. This file is also their program."""

import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

from cache.tiers.chunk_file import read_chunk
from cache.tiers.folder import Folder
from tests.cache.tiers.disks import (
    FILE_BYTES,
    SPEC,
    Replica,
    chain,
    files_in,
    keys_in,
    path_of,
    payload_of,
)

ROOT = Path(__file__).parents[3]
NUM_FILES = 8
WORDS = [first + second + "yz" for first in "ABCDE" for second in "123"]
# A process kills itself at some line of one of these. The test kills it for "anywhere", which may
# also fall inside SQLite.
PLACES = ["write_chunk", "evict", "_create_partial", "_publish", "_commit", "keep", "anywhere"]


def check(folder):
    """The limit holds, every chunk is whole, and none lacks its parent."""
    with Folder(folder, 0).locked():
        assert sum(path.stat().st_size for path in files_in(folder)) <= NUM_FILES * FILE_BYTES
        keys, payload = keys_in(folder), memoryview(bytearray(SPEC.num_bytes))
        for chunk in (chunk for word in WORDS for chunk in chain(word) if chunk.key in keys):
            read_chunk(path_of(folder, chunk), SPEC.fingerprint, chunk.key, 16, payload)
            assert payload == payload_of(chunk)
            assert chunk.parent is None or chunk.parent in keys


def serve(folder, seed, place):
    rng = random.Random(seed)
    lines_left = rng.randrange(1, 100)

    def trace(frame, event, argument):
        nonlocal lines_left
        if frame.f_code.co_name != place:
            return None
        lines_left -= 1
        if not lines_left:
            signal.raise_signal(signal.SIGKILL)
        return trace

    threading.settrace(trace)
    replica = Replica(folder, NUM_FILES)
    for _ in range(10_000):
        chunks = chain(rng.choice(WORDS))
        replica.disk.touch([(chunk.key, time.monotonic()) for chunk in chunks])
        writes = [replica.begin(chunk) for chunk in chunks]
        print(flush=True)
        for chunk, write in zip(chunks, writes, strict=True):
            write.result()
            check(folder)
            replica.serves(chunk)  # It checks the bytes, if the chunk is still there.


def live_and_die(folder, seed):
    rng = random.Random(seed)
    for place in rng.sample(PLACES * 3, 3 * len(PLACES)):
        command = [sys.executable, "-m", __name__, folder, str(rng.random()), place]
        with subprocess.Popen(command, cwd=ROOT, stdout=PIPE, stderr=PIPE, text=True) as process:
            try:
                if place == "anywhere":
                    for _ in range(rng.randrange(2, 6)):
                        process.stdout.readline()
                    time.sleep(rng.random() / 200)
                    process.kill()
                errors = process.communicate()[1]
            finally:
                process.kill()
        assert (process.returncode, errors) == (-signal.SIGKILL, "")
        check(folder)


def test_two_processes_that_keep_being_killed_hold_the_limit_and_damage_nothing(
    open_disk, tmp_path
):
    with ThreadPoolExecutor() as pool:
        for life in [pool.submit(live_and_die, tmp_path, seed) for seed in range(2)]:
            life.result()
    survivor = open_disk(NUM_FILES)
    assert survivor.keys == keys_in(tmp_path) and not list(tmp_path.glob("*.partial"))
    assert survivor.disk.folder.num_bytes == len(files_in(tmp_path)) * FILE_BYTES > 0
    assert all(survivor.save("abcdefgh"))  # No reservation has outlived its writer.
    assert all(map(survivor.serves, chain("abcdefgh")))


if __name__ == "__main__":
    serve(Path(sys.argv[1]), *sys.argv[2:])
