"""Compares a batch that mixes two adapters and the base model with what PEFT makes of each."""

import warnings

import torch

from deployments.config import Settings
from deployments.startup.adapters import read_adapter
from tests.deployments.engines.torch_engine.spans import ragged_logits, random_prompts
from tests.tiny_adapters import build_adapter, load_adapted
from tests.tiny_models import load_reference

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# It has few of the first one's modules, and ranks and alphas of its own.
SECOND = {
    "r": 3,
    "use_rslora": True,
    "target_modules": ["q_proj", "v_proj", "o_proj"],
    "exclude_modules": r".*layers\.0\..*v_proj",
    "rank_pattern": {"v_proj": 17},
    "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 2},
}


def build_two(folder, model_dir, **first):
    """Return settings that name the adapters "a" and "b"."""
    build_adapter(folder / "a", model_dir, **first)
    with warnings.catch_warnings(action="ignore"):  # Some of its patterns match nothing.
        build_adapter(folder / "b", model_dir, seed=1, spread=0.05, **SECOND)
    return {"lora_adapters": {name: str(folder / name) for name in "ab"}}


def load(runner, settings, model_dir, *names):
    settings = Settings(**settings)
    adapters = [read_adapter(settings, name, model_dir) for name in names]
    runner.adapters = {each.digest: runner.load_adapter(settings, each) for each in adapters}
    return adapters


def mixed_errors(runner, settings, model_dir, lengths=(40, 9, 30, 27), chunks=(1, 1, 2, 7, 29)):
    """Return the largest error of each position's logits."""
    a, b = load(runner, settings, model_dir, "a", "b")
    models = {
        each: load_adapted(model_dir, settings["lora_adapters"][each.name]) for each in (a, b)
    }
    models[None], adapters, prompts = (
        load_reference(model_dir),
        [a, None, b, a],
        random_prompts(*lengths),
    )
    with torch.no_grad():
        expected = [
            models[adapter](torch.tensor([prompt])).logits[0]
            for adapter, prompt in zip(adapters, prompts, strict=True)
        ]
    rows = list(ragged_logits(runner, prompts, chunks=chunks, adapters=adapters))
    assert {i for i, _, _ in rows} == set(range(4))
    return torch.stack([(logits - expected[i][at]).abs().max() for i, at, logits in rows])
