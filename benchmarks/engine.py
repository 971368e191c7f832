"""Compare the torch engine with transformers, on one CPU thread or on a GPU.

The contenders take turns, and each keeps its best round. On a CPU, time is the thread's CPU time,
so other work on the machine moves the ratios little.
"""

import argparse
import random
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.machine import arithmetic, cpu_name
from cache.bookkeeping import Bookkeeping
from cache.hashing import BlockHasher
from cache.options import CacheOptions
from deployments.config import Settings
from deployments.engines.scheduling.scheduler import Limits, Scheduler
from deployments.engines.state import ReplicaState
from deployments.engines.torch_engine.model.linear import choose_kernel
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.engines.torch_engine.start import BATCH_TOKENS
from deployments.models.architecture import Architecture, Matrix
from deployments.protocol import Adapter, EngineError, Request
from deployments.startup.model_files import fetch_model

PREFILL_TOKENS = 512
DECODE_CONTEXT = 128
PREFILLS = {"cpu": [PREFILL_TOKENS], "cuda": [PREFILL_TOKENS, 4096]}
DECODES = {  # requests, and the tokens of context that each has
    "cpu": [(1, DECODE_CONTEXT), (8, DECODE_CONTEXT)],
    "cuda": [(1, DECODE_CONTEXT), (8, DECODE_CONTEXT), (32, 1536)],
}
DECODE_STEPS = 8  # in each round
BLOCK_SIZE = 16
NUM_BLOCKS = 4096

Prompts = list[list[int]]
Steps = Iterator[None]  # Each item stands for one more token for every prompt.


def transformers_steps(model: Any, prompts: Prompts) -> Steps:
    """A bare greedy loop, without the overheads of `generate` or logits that nobody reads."""
    tokens, cache = torch.tensor(prompts, device=model.device), None
    while True:
        output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = output.logits.argmax(dim=-1), output.past_key_values
        yield


def engine_steps(
    runner: ModelRunner, max_batch_tokens: int, prompts: Prompts, adapter: Adapter | None = None
) -> Steps:
    """Schedule and run the prompts, from an empty prefix cache."""
    hasher = BlockHasher(block_size=BLOCK_SIZE)
    state = ReplicaState(hasher, CacheOptions(), NUM_BLOCKS, Bookkeeping())
    scheduler = Scheduler(state, Limits(len(prompts), max_batch_tokens))
    for index, prompt in enumerate(prompts):
        scheduler.add(Request(str(index), prompt, hasher.hash(prompt), 4096, adapter=adapter), 0)
    while True:
        served: set[str] = set()
        while len(served) < len(prompts):
            step = scheduler.plan(0)
            for request_id, news in scheduler.commit(step, runner.run(step), 0).items():
                if isinstance(news, EngineError):
                    raise news
                served.add(request_id)
        yield


def cpu_seconds(steps: Steps, count: int = 1) -> float:
    start = time.thread_time()
    for _ in range(count):
        next(steps)
    return time.thread_time() - start


def gpu_seconds(steps: Steps, count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def count_weights(arch: Architecture) -> tuple[int, int]:
    """Count the weights that each prompt token meets, and those that only its last one does.

    A token meets only its own experts, and can stop once the last KV or state is written.
    """
    counts = [0, arch.vocab_size * arch.hidden_size]
    for index, layer in enumerate(arch.layers):
        own = replace(arch, layers=(layer,), layer_inputs=None)
        for matrix in own.parts(Matrix)[1:-1]:  # between the embedding and the head
            uses = layer.experts.num_active if layer.experts and matrix.count > 1 else 1
            is_input = matrix in vars(layer.mixer).values() and matrix != layer.mixer.output
            is_late = index > arch.last_writer or (index == arch.last_writer and not is_input)
            counts[is_late] += uses * matrix.outputs * matrix.inputs
    return counts[0], counts[1]


def prefill_flops(arch: Architecture) -> int:
    return 2 * count_weights(arch)[0]


def find_model(name: str) -> Path:
    return fetch_model(Settings(model=name), weights=True)


def measure(
    contenders: dict[str, Callable[[Prompts], Steps]], vocab_size: int, device: str, rounds: int
) -> dict[str, dict[str, float]]:
    """Return each column's tokens a second, by contender."""
    seconds = gpu_seconds if device == "cuda" else cpu_seconds
    rng, vocabulary = random.Random(0), range(vocab_size)
    columns = {}
    for length in PREFILLS[device]:
        rates = columns[f"Prefill, {length}"] = dict.fromkeys(contenders, 0.0)
        for _ in range(rounds):
            prompts = [rng.choices(vocabulary, k=length)]
            for name, start in contenders.items():
                rates[name] = max(rates[name], length / seconds(start(prompts)))
    for batch, context in DECODES[device]:
        rates = columns[f"Decode, {batch} x {context}"] = dict.fromkeys(contenders, 0.0)
        prompts = [rng.choices(vocabulary, k=context) for _ in range(batch)]
        streams = {name: start(prompts) for name, start in contenders.items()}
        for steps in streams.values():
            next(steps)  # the prefill
        for _ in range(rounds):
            for name, steps in streams.items():
                rates[name] = max(rates[name], batch * DECODE_STEPS / seconds(steps, DECODE_STEPS))
    return columns


@torch.inference_mode()
def compare(model_dir: Path, device: str, rounds: int, max_batch_tokens: int) -> None:
    on_gpu = device == "cuda"
    peer_dtype = choose_kernel(torch.device(device), "auto").dtype if on_gpu else "float32"
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(model_dir, dtype=peer_dtype)
    baseline = f"transformers, {peer_dtype}"
    contenders: dict[str, Callable[[Prompts], Steps]] = {
        baseline: partial(transformers_steps, peer.to(device))
    }
    for dtype in ("auto",) if on_gpu else ("float32", "auto"):
        runner = ModelRunner(model_dir, device, dtype)
        runner.allocate(NUM_BLOCKS, BLOCK_SIZE)
        name = f"warmslot, {dtype}" + (f" ({runner.dtype})" if dtype == "auto" else "")
        contenders[name] = partial(engine_steps, runner, max_batch_tokens)
    columns = measure(contenders, runner.architecture.vocab_size, device, rounds)

    machine = torch.cuda.get_device_name() if on_gpu else cpu_name()
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(f"| Tokens a second | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for name in contenders:
        cells = (
            f"{rates[name]:.1f} ({rates[name] / rates[baseline]:.2f}x)"
            for rates in columns.values()
        )
        print(f"| {name} | {' | '.join(cells)} |")
    if on_gpu:
        return
    gflops, prefill = arithmetic(False).products / 1e9, columns[f"Prefill, {PREFILL_TOKENS}"]
    limit = gflops * 1e9 / prefill_flops(runner.architecture)
    print(
        f"\nAt {gflops:.0f} GFLOP/s, weight products alone limit prefill to "
        f"{limit:.0f} tokens a second ({limit / prefill[baseline]:.2f}x)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="1..100")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--max-batch-tokens", type=int, help="default: as the server's")
    args = parser.parse_args()
    batch_tokens = args.max_batch_tokens or BATCH_TOKENS[args.device]
    if batch_tokens < 32:
        parser.error("--max-batch-tokens must be at least 32")
    torch.set_num_threads(1)
    # Older releases of transformers know only this name.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    compare(find_model(args.model), args.device, args.rounds, batch_tokens)


if __name__ == "__main__":
    main()
