import json
import pkgutil
from types import SimpleNamespace

from benchmarks.ray_prefix_app import ROUTER, Text
from benchmarks.routers import WARM_UPS, read_recording
from deployments.protocol import Request


def test_rays_router_matches_on_the_text_and_not_on_the_token_ids():
    router = object.__new__(pkgutil.resolve_name(ROUTER))
    call = SimpleNamespace(args=(Text("Hello"), Request("id", [1, 2], [], 1)))
    assert router._extract_text_from_request(call) == "Hello"


def test_the_simulated_recording_starts_after_the_warm_up(tmp_path):
    arrivals = [(0, 1)] * len(WARM_UPS) + [(7000, 9), (5000, 8)]
    rows = [
        {"timestamp": ms, "input_length": length, "output_length": 1, "hash_ids": []}
        for ms, length in arrivals
    ]
    (tmp_path / "ingress.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    requests = read_recording(tmp_path, 2).requests
    assert [(request.time_s, request.num_tokens) for request in requests] == [(0, 8), (2, 9)]
