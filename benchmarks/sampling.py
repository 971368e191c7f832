"""What it costs to sample a token, beside transformers: python -m benchmarks.sampling"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from deployments.engines.scheduling.step import Result, Span
from deployments.engines.torch_engine.sampling.sampler import Walk, sample
from deployments.protocol import Request, Sampling

VOCABULARY, NUM_ROWS = 151_936, 100  # Qwen3's
SETTINGS = {
    "temperature 1": Sampling(1.0),
    "0.7, `top_p=0.8`, `top_k=20`": Sampling(0.7, top_p=0.8, top_k=20),
    "1, `top_p=0.95`, `top_k=64`": Sampling(1.0, top_p=0.95, top_k=64),
    "0.6, `top_p=0.9`": Sampling(0.6, top_p=0.9),
}


def ours(sampling: Sampling, row: torch.Tensor, position: int) -> None:
    span = Span(Request("", [], [], 1, sampling), [0], position, [], samples=True)
    sample(row[None], [Walk(span, 0, (), Result())])


def theirs(sampling: Sampling, row: torch.Tensor, position: int) -> None:
    scores = row[None]
    if sampling.temperature != 1:
        scores = TemperatureLogitsWarper(sampling.temperature)(None, scores)
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(None, scores)
    if sampling.top_p < 1:
        scores = TopPLogitsWarper(sampling.top_p)(None, scores)
    torch.multinomial(scores.softmax(dim=1), 1).item()


def milliseconds(draw: Callable[[torch.Tensor, int], None], logits: torch.Tensor) -> float:
    seconds = []
    for position, row in enumerate(logits):
        began = time.thread_time()
        draw(row, position)
        seconds.append(time.thread_time() - began)
    return 1000 * median(seconds)


def main() -> None:
    torch.set_num_threads(1)
    logits = 3 * torch.randn(NUM_ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))
    print("| Sampling | warmslot, ms | transformers, ms | Ratio |")
    for name, sampling in SETTINGS.items():
        own, other = (milliseconds(partial(each, sampling), logits) for each in (ours, theirs))
        print(f"| {name} | {own:.2f} | {other:.1f} | {own / other:.3f} |")


if __name__ == "__main__":
    main()
