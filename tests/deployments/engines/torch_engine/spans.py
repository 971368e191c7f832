"""Hand-made steps, for testing the model without a scheduler."""

import random
from dataclasses import replace

import torch

from deployments.engines.scheduling.step import Span, Step
from deployments.protocol import Request, Sampling

GREEDY = Sampling()


def make_span(tokens, blocks=(), start=0, samples=True, sampling=GREEDY):
    return Span(Request("test", [], [], 1, sampling), list(tokens), start, list(blocks), samples)


def random_prompts(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(128) for _ in range(length)] for length in lengths]


def ragged_logits(runner, prompts, block_size=4, chunks=(1, 1, 1, 2, 7, 150), adapters=None):
    """Feed prompts together in random chunks, and yield (prompt, position, logits).

    The blocks and pages are shuffled and start full of NaN, so that reading a wrong one shows.
    """
    rng, kinds = random.Random(0), runner.cache_shape.kinds
    needs = [-(-len(prompt) // block_size) for prompt in prompts]
    pages = {"window": sum(needs), "recurrent": 3 * len(prompts)}
    runner.allocate(sum(needs), block_size, [pages[kind] for kind in kinds[1:]])
    tables = {}
    for kind, kv in runner.cache.kv.items():
        free = rng.sample(range(sum(needs)), sum(needs))
        kv.write_blocks(free, kv.read_blocks(free).fill_(torch.nan))
        tables[kind] = [[free.pop() for _ in range(need)] for need in needs]
    if "recurrent" in kinds:
        runner.cache.states[:-1] = torch.nan
    done, states = [0] * len(prompts), [None] * len(prompts)
    while active := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        spans, sampled = [], []
        for i in active:
            tokens = prompts[i][done[i] : done[i] + rng.choice(chunks)]
            span = make_span(tokens, tables["full"][i], done[i], samples=rng.random() < 0.8)
            if adapters:
                span.request = replace(span.request, adapter=adapters[i])
            spans.append(span)
            done[i] += len(tokens)
            if "window" in kinds:
                span.window_blocks = tables["window"][i]
            if "recurrent" in kinds:  # Its state is also kept in the middle.
                ends = sorted({done[i] - len(tokens) // 2, done[i]})
                unused = [page for page in range(3 * i, 3 * i + 3) if page != states[i]]
                span.state, span.new_states = states[i], list(zip(ends, unused, strict=False))
                states[i] = span.new_states[-1][1]
            if spans[-1].samples:
                sampled.append((i, done[i] - 1))
        for (i, position), row in zip(sampled, runner.logits(Step(spans)), strict=True):
            yield i, position, row.cpu()
