"""A tool loop through `serve run`, with each family's template on a tiny model that is scripted."""

import json

import pytest

from benchmarks.server import serve_run, wait_until
from tests.agent import Agent, script
from tests.deployments.api.scripted import chunks_of
from tests.e2e.scripted_replies import VARIABLE
from tests.families import FAMILIES, THINKING, save_family
from tests.resources import ROOT
from tests.tiny_models import build_tiny_model

BLOCK = 16
SCRIPTING = {
    "torch": {"logits_processors": "tests.e2e.scripted_replies:Script"},
    "vllm": {"engine_args": json.dumps({"worker_cls": "tests.e2e.scripted_vllm.ScriptedWorker"})},
}
IN_EVERY_RUN = {("torch", "gpt-oss")}
CASES = [
    pytest.param(
        engine,
        family,
        marks=[pytest.mark.vllm] * (engine == "vllm")
        + [pytest.mark.thorough] * ((engine, family) not in IN_EVERY_RUN),
    )
    for engine in SCRIPTING
    for family in ("Qwen3.5", "GLM", "Mistral", "Gemma 4", "gpt-oss")
]


@pytest.mark.parametrize(("engine", "family"), CASES)
def test_each_turn_computes_only_its_new_tokens(model_dir, tmp_path, engine, family):
    tokenizer = save_family(tmp_path, model_dir, family)
    stops = tokenizer.convert_tokens_to_ids(FAMILIES[family][1])
    sizes = {"hidden_size": 128, "max_position_embeddings": 4096}
    build_tiny_model(tmp_path, vocab_size=len(tokenizer), eos_token_id=stops, **sizes)
    settings = {"replicas": 1, "kv_cache_tokens": 8192, "dtype": "float32", **SCRIPTING[engine]}
    env = {VARIABLE: str(tmp_path), "PYTHONPATH": str(ROOT)}
    with serve_run(env, model=tmp_path, engine=engine, **settings) as server:
        for variables in (THINKING, {}):
            agent, known = Agent(variables), 0
            for seed, (tokens, *said) in enumerate(script(tokenizer, stops, variables)):
                (tmp_path / f"{seed}.json").write_text(json.dumps(tokens))
                body = agent.body() | {"seed": seed, "cache_salt": f"thinks: {bool(variables)}"}
                chunks = chunks_of(server.http.post("/v1/chat/completions", json=body))
                assert list(agent.take(chunks)) == said
                usage = chunks[-1]["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] == known // BLOCK * BLOCK
                known = usage["total_tokens"] - 1  # The last token is never fed back.
        wait_until(lambda: "Try:" in server.log)
        assert "NAME" in server.log.partition("tool calls")[2] and "warning" not in server.log
