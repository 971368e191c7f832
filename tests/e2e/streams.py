import json
from contextlib import ExitStack

import pytest


def read_stream(server, body, on_chunk=lambda: None):
    """Return a streamed completion's text, usage and replica. An error event fails the test."""
    body = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True} | body
    text, usage = "", None
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                text += "".join(choice["text"] for choice in chunk["choices"])
                usage = chunk.get("usage")
                on_chunk()
    return (
        text,
        (usage["prompt_tokens"], usage["completion_tokens"]),
        reply.headers["x-warmslot-replica"],
    )


def crowd_out(server, prompt, replica, max_tokens, stream_tokens=800):
    """Start streams of a prompt until it is sent away from `replica`, and return that reply."""
    body = {"prompt": prompt, "max_tokens": stream_tokens, "ignore_eos": True, "stream": True}
    with ExitStack() as streams:
        for _ in range(60):
            reply = server.complete(prompt, max_tokens)
            if reply.headers["x-warmslot-replica"] != replica:
                return reply
            streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))
    pytest.fail("the router never gave way")
