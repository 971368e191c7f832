"""A tiny random model with recurrent layers, behind `serve run` on two replicas."""

from functools import partial

import pytest

from benchmarks.server import cached_tokens, serve_run, wait_until
from tests.dialects import CHAT, user
from tests.e2e.cued_model import serve_cued
from tests.e2e.prompts import home, text
from tests.e2e.streams import crowd_out
from tests.families import REASONING
from tests.rewriting import TOOLS, body_for, said, tool_loop, words
from tests.tiny_families import build_family
from tests.tiny_hybrids import build_hybrid

pytestmark = pytest.mark.thorough


@pytest.mark.vllm
def test_a_conversation_resumes_at_home_and_its_state_follows_it_to_a_peer(model_dir, tmp_path):
    model = build_hybrid(tmp_path, "qwen3.5", model_dir)
    with serve_run(model=model, engine="vllm", dtype="float32", kv_cache_tokens=16384) as server:
        prompt = list(range(1000, 3000))
        cold = server.complete(prompt, 8)
        assert cached_tokens(cold) == 0

        def predicted(tokens):
            return server.http.post("/route", json={"prompt": tokens}).json()["predicted_tokens"]

        wait_until(lambda: predicted(prompt) == 1968)

        moved = crowd_out(server, prompt, home(cold), 8, stream_tokens=2000)
        assert (text(moved), cached_tokens(moved)) == (text(cold), 1968)
        wait_until(lambda: server.metric("prompt_tokens_total", source="peer") >= 1968)

        branch = prompt[:1000] + [7] * 100  # Its full layers match, but there is no state.
        assert predicted(branch) == cached_tokens(server.complete(branch)) == 0
        assert server.metric("missed_tokens_total", cause="stale") == 0
        wait_until(lambda: server.metric("kv_blocks", state="in_use") == 0)


def test_the_torch_engine_resumes_at_home_and_at_a_peer(model_dir, tmp_path):
    model = build_hybrid(tmp_path, "qwen3.5", model_dir)
    with serve_run(model=model, engine="torch", dtype="float32", kv_cache_tokens=16384) as server:
        prompt = list(range(1000, 3000))
        cold = server.complete(prompt, 8)

        def predicted(tokens):
            return server.http.post("/route", json={"prompt": tokens}).json()["predicted_tokens"]

        wait_until(lambda: predicted(prompt) == 1984)
        branch = prompt[:1000] + [7] * 100  # It goes on from the end of the last chunk before it.
        assert predicted(branch) == cached_tokens(server.complete(branch)) == 768

        moved = crowd_out(server, prompt, home(cold), 8, stream_tokens=2000)
        assert text(moved) == text(cold)
        assert cached_tokens(moved) in (1792, 1984)  # One of the crowd may have moved before it.
        wait_until(lambda: server.metric("prompt_tokens_total", source="peer") >= 1792)
        assert server.metric("missed_tokens_total", cause="stale") == 0
        wait_until(lambda: server.metric("kv_state_bytes", state="in_use") == 0)
        assert server.metric("kv_state_bytes", kind="recurrent", state="cached") > 0


def test_under_its_own_template_each_turn_of_an_agent_computes_only_what_is_new(
    model_dir, tmp_path
):
    """Qwen3.5's template drops earlier reasoning when the user speaks, and no state can go back."""
    build, answer = partial(build_family, name="qwen3.5"), words("answer", 60)
    with serve_cued(tmp_path, model_dir, build, replicas=1, kv_cache_tokens=2**15) as server:

        def send(messages):
            reply = server.http.post(CHAT, json=body_for(CHAT, messages, TOOLS))
            return reply.json()["usage"]["prompt_tokens"], cached_tokens(reply)

        server.teach({"": ("read", {"path": "a"})})
        before, _ = send(tool_loop("c", 5, REASONING))
        server.teach({"": answer})
        _, cached = send(messages := tool_loop("c", 6, REASONING))
        assert before - 16 <= cached
        ahead = wait_until(lambda: server.metric("prefill_ahead_tokens_total"))
        total, cached = send([*messages, said(answer, REASONING), user("Thanks")])
        assert total - cached < 32 < 400 < ahead
