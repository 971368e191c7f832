"""Small made-up traces."""

import random

import mmh3

from deployments.replay.trace import Trace, TraceRequest

BLOCK = 256


def chain(name, num_blocks, start=0):
    return [mmh3.hash_bytes(f"{name}/{depth}") for depth in range(start, num_blocks)]


def request(time_s, prefix, num_blocks, num_output=1, shared=0, **fields):
    """Its first `shared` blocks are a system prompt, and the rest are named after `prefix`."""
    hashes = chain("system", shared) + chain(prefix, num_blocks, shared)
    return TraceRequest(time_s, hashes, BLOCK * num_blocks + 1, num_output, **fields)


def conversation(name, sizes, think_s=1.0, start_s=0.0, num_output=1, shared=0):
    """An agent whose prompts have `sizes` blocks, and which calls a tool in all turns but one."""
    return [
        request(
            start_s + turn * think_s,
            name,
            size,
            num_output,
            shared,
            calls_tool=turn < len(sizes) - 1,
            name=f"{name}#{turn}",
            follows=f"{name}#{turn - 1}" if turn else None,
            think_s=think_s * bool(turn),
        )
        for turn, size in enumerate(sizes)
    ]


def trace_of(*groups):
    return Trace(BLOCK, sorted((r for group in groups for r in group), key=lambda r: r.time_s))


def agents(count, num_turns=12):
    """Agents of about 30 blocks, of which 2 are a system prompt, with quick tools."""
    rng, groups = random.Random(0), []
    for number in range(count):
        first = rng.randrange(20, 30)
        sizes = range(first, first + num_turns + rng.randrange(4))
        groups.append(conversation(number, sizes, rng.uniform(0.5, 2), number, 10, shared=2))
    return trace_of(*groups)
