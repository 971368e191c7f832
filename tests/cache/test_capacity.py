import hashlib
import json
from collections import OrderedDict
from itertools import takewhile

import pytest

from cache.capacity import SCALES, CapacityModel
from tests.resources import public_data
from tests.toy import ToyReplica, letters


def lru_hit_tokens(requests, num_blocks):
    cache, hits = OrderedDict(), 0
    for chain, num_tokens in requests:
        hits += 512 * len(list(takewhile(cache.__contains__, chain[: (num_tokens - 1) // 512])))
        for block in reversed(chain):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > num_blocks:
            cache.popitem(last=False)
    return hits


@pytest.mark.parametrize("max_samples", [32_768, 4000], ids=["default", "one-block-in-four"])
def test_the_estimate_is_within_three_points_of_a_real_lru_cache(max_samples):
    rows = map(json.loads, public_data("mooncake/conversation.jsonl").read_text().splitlines())
    requests = [
        (
            [
                hashlib.sha256(b"%d" % n).digest()
                for n in row["hash_ids"][: row["input_length"] // 512]
            ],
            row["input_length"],
        )
        for row in rows
    ]
    model, total = CapacityModel(2000, 512, max_samples), sum(length for _, length in requests)
    for request in requests:
        model.request(*request)
    for scale in SCALES:
        truth = lru_hit_tokens(requests, scale * 2000) / total
        assert 1 - model.missed_tokens[scale] / total == pytest.approx(truth, abs=0.03)


def test_evictions_report_their_age_and_whether_a_chunk_was_ever_read(monkeypatch):
    replica = ToyReplica(chunk_size=32, ram_chunks=3, slots=0)
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    replica.run(letters("ABCD"))
    replica.pool.evict(4)
    assert replica.found(letters("ABx")) == {"ram": 32}
    monkeypatch.setattr("time.monotonic", lambda: 140.0)
    replica.run(letters("uvwxyz"))
    assert replica.metric("kv_unread_evictions_total", tier="ram") == 1
    assert replica.metric("kv_eviction_age_seconds_count", tier="ram") == 4
    assert replica.metric("kv_eviction_age_seconds_sum", tier="ram") == 4 * 40
