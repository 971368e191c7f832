"""Hand-made steps, for testing the model without a scheduler."""

import random

import torch

from deployments.engines.scheduling.step import Span, Step
from deployments.protocol import Request, Sampling

GREEDY = Sampling()


def make_span(tokens, blocks=(), start=0, samples=True, sampling=GREEDY):
    return Span(Request("test", [], [], 1, sampling), list(tokens), start, list(blocks), samples)


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(128) for _ in range(length)] for length in lengths]


def ragged_logits(runner, prompts, block_size=4, chunks=(1, 1, 1, 2, 7, 150)):
    """Feed prompts together in random chunks, and yield (prompt, position, logits).

    The blocks are shuffled and start full of NaN, so that reading a wrong row shows.
    """
    rng = random.Random(0)
    needs = [-(-len(prompt) // block_size) for prompt in prompts]
    free = rng.sample(range(sum(needs)), sum(needs))
    runner.allocate(len(free), block_size)
    runner.kv.write_blocks(free, runner.kv.read_blocks(free).fill_(torch.nan))
    tables = [[free.pop() for _ in range(need)] for need in needs]
    done = [0] * len(prompts)
    while active := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        spans, sampled = [], []
        for i in active:
            tokens = prompts[i][done[i] : done[i] + rng.choice(chunks)]
            spans.append(make_span(tokens, tables[i], done[i], samples=rng.random() < 0.8))
            done[i] += len(tokens)
            if spans[-1].samples:
                sampled.append((i, done[i] - 1))
        for (i, position), row in zip(sampled, runner.logits(Step(spans)), strict=True):
            yield i, position, row.cpu()
