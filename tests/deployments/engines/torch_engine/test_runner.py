import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from deployments.engines.scheduling.step import Result, Step
from deployments.engines.torch_engine.runner import ModelRunner
from tests.deployments.engines.torch_engine.spans import make_span
from tests.resources import public_data
from tests.tiny_models import build_tiny_model


@pytest.fixture
def runner(tmp_path):
    runner = ModelRunner(build_tiny_model(tmp_path))
    runner.allocate(8, 4)
    return runner


def test_each_span_gets_its_result_on_any_thread(runner):
    step = Step([make_span([5, 6], [0]), make_span([7], [1], samples=False), make_span([8], [2])])
    first, second = runner.logits(step).argmax(dim=1).tolist()
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(runner.run, step).result()
    assert results == [Result([first]), Result(), Result([second])]
    assert runner.run(Step(step.spans[1:2])) == [Result()]
    assert runner.run(Step()) == []


def test_a_request_whose_kv_is_nan_fails_alone(runner):
    runner.run(Step([make_span([5, 6, 7], [0]), make_span([8], [1])]))
    spoiled, healthy = make_span([9], [0], start=3), make_span([9], [1], start=1)
    [expected] = runner.run(Step([healthy]))
    runner.kv.write_blocks([0], runner.kv.read_blocks([0]).fill_(torch.nan))
    failure, result = runner.run(Step([spoiled, healthy]))
    assert "not finite" in failure.error
    assert result == expected


def test_kv_bytes_per_token_is_what_a_block_holds(runner):
    assert runner.kv.read_blocks([0]).nbytes == 4 * runner.kv_bytes_per_token


def top_tokens(model_dir, dtype, tokens):
    """The top token after every position: one-token spans see the KV of earlier spans."""
    runner = ModelRunner(model_dir, dtype=dtype)
    runner.allocate(1, 256)
    spans = [make_span([token], [0], start) for start, token in enumerate(tokens)]
    return torch.tensor([result.tokens[0] for result in runner.run(Step(spans))])


def test_the_default_dtype_agrees_with_float32_on_real_text(model_dir):
    lines = public_data("spec-bench/questions.jsonl").read_text().splitlines()
    article = next(q for q in map(json.loads, lines) if q["category"] == "summarization")
    tokens = AutoTokenizer.from_pretrained(model_dir).encode(article["turns"][0])[:256]
    assert len(tokens) == 256
    agreement = top_tokens(model_dir, "auto", tokens) == top_tokens(model_dir, "float32", tokens)
    assert agreement.float().mean() >= 0.95
