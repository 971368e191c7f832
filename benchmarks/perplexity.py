"""Compare tokens and perplexity with llama.cpp's, on the same GGUF files and text.

python -m benchmarks.perplexity FOLDER_OF_BINARIES TEXT FILE.gguf...

As llama-perplexity does, it cuts the text into pieces of 512 tokens, and scores the second half of
each.
"""

import argparse
import json
import math
import re
import subprocess
from pathlib import Path
from statistics import fmean

from benchmarks.engine import BLOCK_SIZE, find_model
from deployments.engines.scheduling.step import Span, Step
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.protocol import Request
from deployments.startup.tokenizer import load_tokenizer

PIECE, HALF = 512, 256


def run_peer(program: Path, gguf: Path, text: Path, *options: str) -> tuple[str, str]:
    command = [str(program), "-m", str(gguf), "-f", str(text), "--no-escape", *options]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{program.name} failed:\n{done.stderr[-2000:]}")
    return done.stdout, done.stderr


def perplexity(runner: ModelRunner, pieces: list[list[int]]) -> float:
    request, blocks = Request("text", [], [], 1), list(range(PIECE // BLOCK_SIZE))
    runner.allocate(len(blocks), BLOCK_SIZE)
    scores = []
    for piece in pieces:
        runner.run(Step([Span(request, piece[:HALF], 0, blocks, False)]))
        scored = Span(request, piece[HALF:-1], HALF, blocks, False, targets=piece[HALF + 1 :])
        scores += [each.value for each in runner.run(Step([scored]))[0].prompt_logprobs]
    return math.exp(-fmean(scores))


def compare(binaries: Path, text: Path, gguf: Path, count: int) -> None:
    model_dir = find_model(str(gguf))
    tokenizer, content = load_tokenizer(model_dir), text.read_bytes().decode()
    tokens = tokenizer.encode(content)
    theirs = json.loads(run_peer(binaries / "llama-tokenize", gguf, text, "--ids")[0])
    if len(tokens) < max(2, count) * PIECE:
        raise SystemExit(f"{text} has only {len(tokens)} tokens: lower --pieces")
    bos = tokenizer.encode("")  # Each piece starts with it, if the model takes one.
    pieces = [bos + tokens[i * PIECE + len(bos) : (i + 1) * PIECE] for i in range(count)]
    ours = perplexity(ModelRunner(model_dir, "cpu"), pieces)
    options = "-c", str(PIECE), "--chunks", str(count)
    report = "".join(run_peer(binaries / "llama-perplexity", gguf, text, *options))
    peer = float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0])
    print(
        f"| {gguf.stem} | {len(tokens)}, {'the same' if tokens == theirs else 'DIFFERENT'} "
        f"| {peer:.3f} | {ours:.3f} | {ours / peer - 1:+.2%} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="holds llama-perplexity and llama-tokenize")
    parser.add_argument("text", type=Path)
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--pieces", type=int, default=16, help="how many are scored")
    args = parser.parse_args()
    programs = args.binaries / "llama-perplexity", args.binaries / "llama-tokenize"
    for path in (*programs, args.text, *args.gguf):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    print("| File | Tokens | llama.cpp | warmslot | Difference |\n|---|---|---|---|---|")
    for gguf in args.gguf:
        compare(args.binaries, args.text, gguf, args.pieces)


if __name__ == "__main__":
    main()
