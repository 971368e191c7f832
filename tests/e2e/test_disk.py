"""The disk tier through `serve run`, over a restart and a crash."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.server import cached_tokens, serve_run
from tests.e2e.prompts import prompt, text

SETTINGS = {"dtype": "float32", "chunk_size": 32, "kv_cache_tokens": 1024}


def test_the_disk_survives_a_stop_and_a_kill_in_the_middle_of_writes(tmp_path):
    settings = SETTINGS | {"disk_cache": "2GiB", "disk_cache_dir": tmp_path, "replicas": 1}
    with serve_run(**settings) as server:
        cold = text(server.complete(prompt(0), 8))
    with serve_run(**settings) as server, ThreadPoolExecutor(4) as pool:
        warm = server.complete(prompt(0), 8)
        assert (text(warm), cached_tokens(warm)) == (cold, 192)
        processes = [*server.processes(), server.process]
        for number in range(1, 5):
            pool.submit(server.complete, prompt(number))
        deadline = time.monotonic() + 60
        while len(names := os.listdir(tmp_path)) < 9 or not any("partial" in n for n in names):  # noqa: PTH208
            assert time.monotonic() < deadline
        for process in sorted(processes, key=lambda p: "Replica" not in str(p)):
            process.kill()
    with serve_run(**settings | {"replicas": 2}) as server:
        assert not list(tmp_path.glob("*.partial"))
        assert server.metric("kv_tier_bytes", tier="disk") == sum(
            path.stat().st_size for path in tmp_path.iterdir()
        )
        after_crash = [text(server.complete(prompt(number), 4)) for number in range(5)]
        assert server.metric("prompt_tokens_total", source="disk") >= 192 + 2 * 32
        assert server.metric("kv_load_failures_total") == 0
        server.http.delete("/cache").raise_for_status()
        assert not list(tmp_path.iterdir())
        assert after_crash == [text(server.complete(prompt(number), 4)) for number in range(5)]
        assert server.metric("kv_single_token_saves_total") == 0
