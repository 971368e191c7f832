"""Draws a token from each of many rows on their own device, with no wait for the host.

It is the race of draw.py: groups of tokens first, and then the tokens of the winning group. That
file repeats the race until the winner is in the nucleus. Here the nucleus is found beforehand.
"""

import math
import struct
from collections.abc import Sequence
from hashlib import blake2b

import torch
import torch.nn.functional as F
from torch import Tensor

from deployments.engines.torch_engine.device import upload, upload_indices
from deployments.engines.torch_engine.sampling.draw import GROUP, HOTTEST, is_greedy
from deployments.protocol import Sampling

NO_TOKEN = -1  # for a row that has a NaN, or no finite highest logit
_LOGITS_AT_ONCE = 2**25  # Sorting takes about 32 bytes for each, so this bounds it to 1 GB.


def draw_batch(logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """[rows, vocabulary] -> [rows]. A row's noise depends on its seed and position alone."""
    highest, tokens = logits.max(dim=1)  # A NaN anywhere in a row is its highest.
    rows = [row for row, sampling in enumerate(samplings) if not is_greedy(sampling)]
    at_once = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    for start in range(0, len(rows), at_once):
        some = rows[start : start + at_once]
        index = upload_indices(some, logits.device)
        weights = _weigh(logits[index], highest[index, None], [samplings[row] for row in some])
        keys = [_key(samplings[row].seed, positions[row]) for row in some]
        tokens.index_copy_(0, index, _race(weights, upload_indices(keys, logits.device)))
    return tokens.masked_fill_(~highest.isfinite(), NO_TOKEN)


def _weigh(logits: Tensor, highest: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Return weights in proportion to the probabilities. The likeliest token has 1."""
    device, size = logits.device, logits.shape[1]
    settings = [(min(each.temperature, HOTTEST), each.min_p, each.top_p) for each in samplings]
    temperature, min_p, top_p = upload(torch.tensor(settings).float(), device).split(1, dim=1)

    def weights_of(values: Tensor) -> Tensor:
        weights = (values - highest).div_(temperature).exp_()
        return weights.masked_fill_(weights < min_p, 0)

    weights = weights_of(logits)
    top_ks = [each.top_k if 0 < each.top_k < size else 0 for each in samplings]
    # Only a row with top_p and no top_k needs the whole vocabulary sorted.
    needs = (k or size * (each.top_p < 1) for k, each in zip(top_ks, samplings, strict=True))
    if not (width := max(needs)):
        return weights
    top = logits.topk(width, dim=1).values  # [rows, width], the highest first

    def keep(counts: Tensor, is_cut: Tensor) -> None:
        """Keep so many of each row's tokens, and any that tie with the last of them."""
        floor = top.gather(1, (counts - 1).clamp_(min=0)).masked_fill_(~is_cut, -math.inf)
        weights.masked_fill_(logits < floor, 0)

    top_k = upload_indices(top_ks, device)[:, None]
    keep(top_k, top_k > 0)
    # A token is in the nucleus unless the likelier ones fill it.
    nucleus = top_p * weights.sum(dim=1, keepdim=True)
    is_open = weights_of(top[:, :-1]).cumsum_(dim=1) < nucleus
    keep(1 + is_open.sum(dim=1, keepdim=True), top_p < 1)
    return weights


def _race(weights: Tensor, keys: Tensor) -> Tensor:
    table = F.pad(weights, (0, -weights.shape[1] % GROUP)).view(len(weights), -1, GROUP)
    noise = _exponentials(keys, GROUP + table.shape[1])  # [rows, GROUP + groups]
    group = (table.sum(dim=2) / noise[:, GROUP:]).argmax(dim=1)
    runners = table.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]  # [rows, GROUP]
    return group * GROUP + (runners / noise[:, :GROUP]).argmax(dim=1)


def _key(seed: int, position: int) -> int:
    digest = blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _exponentials(keys: Tensor, count: int) -> Tensor:
    """Return `count` numbers for each key. torch's generators serve only one seed a launch."""
    # SplitMix64, in signed integers that wrap around
    bits = keys[:, None] + torch.arange(count, device=keys.device) * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ _shift(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shift(bits, 27)) * (0x94D049BB133111EB - 2**64)
    uniform = (_shift(bits ^ _shift(bits, 31), 12).double() + 0.5) * 2.0**-52  # never 0 or 1
    return -uniform.log()


def _shift(bits: Tensor, count: int) -> Tensor:
    """Shift right, without the copies of the sign that `>>` brings in."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
