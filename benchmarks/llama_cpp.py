"""Compare the torch engine with a native build of llama.cpp, on the same GGUF files.

python -m benchmarks.llama_cpp FOLDER_OF_BINARIES FILE.gguf...

In each round of a test, llama.cpp runs with flash attention off and on, then warmslot runs, and
then the machine's limits are timed. Each figure is the median of the rounds, and llama.cpp's is
that of its better setting.
"""

import argparse
import json
import os
import random
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from benchmarks import engine, machine
from benchmarks.engine import BLOCK_SIZE
from cache.bookkeeping import Bookkeeping
from cache.hashing import BlockHasher
from cache.options import CacheOptions
from deployments.engines.scheduling.scheduler import Limits, Scheduler
from deployments.engines.scheduling.step import Result
from deployments.engines.state import ReplicaState
from deployments.engines.torch_engine.model.weights import Weights
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.engines.torch_engine.start import BATCH_TOKENS
from deployments.models.architecture import Experts, GatedDelta, Matrix, SelfAttention
from deployments.protocol import Request

DECODE_STEPS = 16
# warmslot's weights lie on huge pages. With these, llama.cpp reads its own into such memory too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "LLAMA_ARG_LOAD_MODE": "none"}


@dataclass(frozen=True)
class Test:
    name: str
    context: int
    decoders: int = 0  # With none, the prompt itself is timed.


TESTS = {
    "prefill": Test("Prefill, 512", 512),
    "decode": Test("Decode, 1 x 128", 128, 1),
    "batch": Test("Decode, 8 x 1,536", 1536, 8),
    "short-batch": Test("Decode, 8 x 128", 128, 8),
    "long-prefill": Test("Prefill, 8,000", 8000),
}


def peer_rate(binaries: Path, gguf: Path, test: Test, flash: str, is_recurrent: bool) -> float:
    """Each sequence has its own KV (-no-kvu), as a copy of one prompt's (-pps) if that can be."""
    threads, batch = torch.get_num_threads(), max(1, test.decoders)
    options = (
        f"-t {threads} -tb {threads} -fa {flash} -no-kvu -c {batch * (test.context + 128)} "
        f"{'' if is_recurrent else '-pps'} "
        f"-npp {test.context} -ntg {DECODE_STEPS if test.decoders else 1} -npl {batch} "
        "--output-format jsonl"
    )
    command = [str(binaries / "llama-batched-bench"), "-m", str(gguf), *options.split()]
    done = subprocess.run(command, env=os.environ | HUGE_PAGES, capture_output=True, text=True)
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not lines:
        raise SystemExit(f"llama-batched-bench failed:\n{done.stderr[-2000:]}")
    return float(lines[0]["speed_tg" if test.decoders else "speed_pp"])


def our_rates(runner: ModelRunner, test: Test) -> Iterator[float]:
    """Yield a rate for each round. It includes scheduling and sampling, which the peer's lacks."""
    rng, vocabulary = random.Random(0), range(runner.architecture.vocab_size)
    prompts = [rng.choices(vocabulary, k=test.context) for _ in range(max(1, test.decoders))]
    num_blocks = len(prompts) * (test.context // BLOCK_SIZE + 4)
    layout = runner.cache_shape.layout(BLOCK_SIZE, runner.kv_dtype)
    num_states = len(prompts) * (test.context // CacheOptions().chunk_size + 4)
    state_pages = tuple(
        num_blocks if layout.groups[number].kind == "window" else num_states
        for number in layout.stateful
    )
    runner.allocate(num_blocks, BLOCK_SIZE, state_pages)
    # Memory that was never written is all one page of zeros.
    for kv in runner.cache.kv.values():
        for block in range(num_blocks):
            kv.view_block(block).normal_()
    if runner.cache.states is not None:
        runner.cache.states[:-1].uniform_(-0.01, 0.01)
    while True:
        hasher, options = BlockHasher(BLOCK_SIZE), CacheOptions()
        state = ReplicaState(hasher, options, num_blocks, Bookkeeping(), layout=layout)
        step_tokens = test.decoders * test.context or BATCH_TOKENS["cpu"]
        scheduler = Scheduler(state, Limits(len(prompts), step_tokens, state_pages=state_pages))
        for index, prompt in enumerate(prompts):
            length = DECODE_STEPS + 1 if test.decoders else 1
            scheduler.add(Request(str(index), prompt, state.hasher.hash(prompt), length), 0)
        if test.decoders:  # Their prompts are not timed, so the random KV stands for them.
            scheduler.commit(scheduler.plan(0), [Result([0]) for _ in prompts], 0)
        began = time.perf_counter()
        while (step := scheduler.plan(0)).spans:
            scheduler.commit(step, runner.run(step), 0)
        yield (test.decoders * DECODE_STEPS or test.context) / (time.perf_counter() - began)


def limit(runner: ModelRunner, weights: Weights, test: Test) -> float:
    """The rate at which either arithmetic or memory would be fully used."""
    arch, rates = runner.architecture, machine.arithmetic(weights.is_quantised)
    layers = [
        (each, min(test.context, each.window or test.context)) for each in arch.parts(SelfAttention)
    ]
    attention = sum(4 * each.num_heads * each.head_size * keys for each, keys in layers)
    if not test.decoders:
        return 1 / (engine.prefill_flops(arch) / rates.products + attention / 2 / rates.attention)
    count = sum(engine.count_weights(arch))
    stored = sum(each.count * each.outputs * each.inputs for each in set(arch.parts(Matrix)))
    stored -= weights.has_tied_head * arch.vocab_size * arch.hidden_size
    # A step reads each weight once at most, and of the experts at least one token's.
    share = count / stored if arch.parts(Experts) else 1
    traffic = share * sum(file.stat().st_size for file in weights.files) / test.decoders
    traffic += sum(4 * each.num_kv_heads * each.head_size * keys for each, keys in layers)
    traffic += sum(8 * each.state_size for each in arch.parts(GatedDelta))  # read, and written
    arithmetic = 2 * count / rates.products + attention / rates.attention
    return 1 / max(arithmetic, traffic / machine.memory_rate())


def compare(binaries: Path, gguf: Path, tests: list[Test], flashes: list[str], rounds: int) -> None:
    model_dir = engine.find_model(str(gguf))
    runner = ModelRunner(model_dir, "cpu")
    weights = Weights(runner.architecture, model_dir)
    for test in tests:
        peers: dict[str, list[float]] = {flash: [] for flash in flashes}
        rates, ours, shares = our_rates(runner, test), [], []
        for _ in range(rounds):
            for flash, found in peers.items():
                found.append(
                    peer_rate(binaries, gguf, test, flash, "recurrent" in runner.cache_shape.kinds)
                )
            ours.append(next(rates))
            shares.append(ours[-1] / limit(runner, weights, test))
        theirs, flash = max((median(found), flash) for flash, found in peers.items())
        ratios = [own / peer for own, peer in zip(ours, peers[flash], strict=True)]
        rate, ratio, share = median(ours), median(ratios), median(shares)
        low, high = min(ratios), max(ratios)
        print(
            f"| {gguf.stem} | {torch.get_num_threads()} | {test.name} | {theirs:.1f} ({flash}) "
            f"| {rate:.1f} | {ratio:.2f} ({low:.2f} to {high:.2f}) | {share:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder that holds llama-batched-bench")
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=list(TESTS))
    parser.add_argument("--flash", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 101), metavar="1..100")
    args = parser.parse_args()
    for path in (args.binaries / "llama-batched-bench", *args.gguf):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    print(f"{machine.cpu_name()}\n")
    print(
        "| File | Threads | Tokens a second | llama.cpp (flash) | warmslot | Ratio | Of the limit |"
    )
    print("|---|---|---|---|---|---|---|")
    for gguf in args.gguf:
        for threads in args.threads:
            torch.set_num_threads(threads)
            compare(
                args.binaries, gguf, [TESTS[name] for name in args.tests], args.flash, args.rounds
            )


if __name__ == "__main__":
    main()
