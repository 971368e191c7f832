"""Adapters on the compiled kernels."""

import random

import pytest
import torch

from deployments.engines.torch_engine.runner import ModelRunner
from deployments.models.lora import MAX_RANK
from tests.deployments.engines.torch_engine.adapted import build_two, load, mixed_errors
from tests.deployments.engines.torch_engine.native.conftest import HOSTED, LOADED, built_for
from tests.deployments.engines.torch_engine.spans import ragged_logits, random_prompts
from tests.tiny_families import build_family
from tests.tiny_models import build_tiny_model

SHORT = {"lengths": (30, 3, 15, 4), "chunks": (1, 2, 13, 29)}  # for the slow builds


@built_for([*LOADED, *HOSTED])
def test_a_mixed_batch_of_random_shapes_gives_the_logits_of_peft(
    tmp_path, library, native_runner, request
):
    rng, unit = random.Random(request.node.name), max(8, library.lanes)
    model = build_tiny_model(
        tmp_path / "model",
        "qwen2",
        num_hidden_layers=2,
        head_dim=unit * rng.randint(1, 3),
        hidden_size=unit * rng.randint(2, 5),
        intermediate_size=unit * rng.randint(1, 13),
    )
    two = build_two(tmp_path, model, r=rng.randint(1, 40))
    assert mixed_errors(native_runner(model), two, model, **SHORT).max() < 0.03
    assert library.c.MAX_RANK == MAX_RANK


@built_for([LOADED[0], HOSTED[-1]])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small"])
def test_the_other_parts_of_a_layer_are_adapted_too(tmp_path, native_runner, name):
    # With all the experts, rounding cannot tip a choice among them.
    changes = {"num_experts_per_tok": 5} if "moe" in name else {}
    model = build_family(tmp_path / "model", name, **changes)
    two = build_two(tmp_path, model, spread=0.05)
    assert mixed_errors(native_runner(model), two, model, **SHORT).max() < 0.08


def test_quantised_weights_take_adapters_and_threads_change_no_bit(tmp_path, native_runner):
    model = build_tiny_model(tmp_path / "model", intermediate_size=96)
    two, prompts = build_two(tmp_path, model), random_prompts(40, 30, 20)

    def run(runner, threads=1, adapted=True):
        torch.set_num_threads(threads)
        adapters = [*load(runner, two, model, "a", "b"), None] if adapted else None
        rows = list(ragged_logits(runner, prompts, chunks=(1, 2, 15), adapters=adapters))
        return [torch.stack([row for i, _, row in rows if i == n]) for n in range(3)]

    runner = native_runner(model, quantization="q8_0")
    mixed, base = run(runner), run(runner, adapted=False)
    exact = run(ModelRunner(model, "cpu", "float32", "q8_0"))
    for own, expected, unadapted in zip(mixed[:2], exact, base, strict=False):
        assert (own - expected).abs().mean() < 0.2 * (unadapted - expected).abs().mean()
    assert torch.equal(mixed[2], base[2])
    assert all(map(torch.equal, mixed, run(runner, threads=3)))
