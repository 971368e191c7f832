"""Measure what a random adapter on every projection costs the torch engine, on one CPU thread."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks import engine
from benchmarks.machine import cpu_name
from deployments.config import Settings
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.engines.torch_engine.start import BATCH_TOKENS
from deployments.models.architecture import Architecture
from deployments.startup.adapters import CONFIG, WEIGHTS, read_adapter


def write_adapter(folder: Path, arch: Architecture, rank: int) -> None:
    tensors = {}
    for place in (matrix.places.safetensors[0] for matrix in arch.matrix_numbers):
        if place.name.endswith("_proj.weight") and "{expert}" not in place.name:
            name = "base_model.model." + place.name.replace("weight", "lora_{}.weight")
            tensors[name.format("A")] = 0.01 * torch.randn(rank, place.shape[1])
            tensors[name.format("B")] = 0.01 * torch.randn(place.shape[0], rank)
    save_file(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--quantization", choices=["q8_0", "q4_0"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    model_dir = engine.find_model(args.model)
    runner = ModelRunner(model_dir, "cpu", "auto", args.quantization)
    runner.allocate(engine.NUM_BLOCKS, engine.BLOCK_SIZE)
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), runner.architecture, args.rank)
        settings = Settings(lora_adapters={"random": folder})
        adapter, began = read_adapter(settings, "random", model_dir), time.thread_time()
        runner.adapters = {adapter.digest: runner.load_adapter(settings, adapter)}
        seconds, megabytes = time.thread_time() - began, adapter.num_bytes / 1e6
    base = partial(engine.engine_steps, runner, BATCH_TOKENS["cpu"])
    contenders: dict[str, Callable[[engine.Prompts], engine.Steps]]
    contenders = {"base": base, "adapted": partial(base, adapter=adapter)}
    print(f"{cpu_name()}\nLoad: {megabytes:.1f} MB at {megabytes / seconds:.0f} MB/s")
    for name, rates in engine.measure(contenders, runner.architecture.vocab_size, "cpu", 5).items():
        ratio = rates["adapted"] / rates["base"]
        print(f"{name}: {rates['adapted']:.1f} tokens a second, {ratio:.2f}x the base model's")


if __name__ == "__main__":
    main()
