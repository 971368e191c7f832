"""Flash attention in Triton, which reads keys and values where they lie in the paged KV.

A row is one query head of one token. The rows that share a KV head are numbered
`token * GROUP + head in the group`, and up to ROWS of them form a tile, which reads each key once.
A job is a tile and a range of keys. If a tile has several jobs, each leaves a partial result, and
`merge` adds those up. paged.py makes the tables.

Only the model's shape is compiled in, so no length, batch, window or block size compiles anew.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)  # The GPU's own exponential has the base 2.
_LOWEST = tl.constexpr(-1e30)  # A finite peak, so that a row which sees no key gets no NaN.


@triton.jit(do_not_specialize=["block_shift"])
def attend(
    queries: tl.tensor,  # [tokens, kv heads, GROUP, HEAD_SIZE]
    token_stride: tl.tensor,  # of `queries`
    kv: tl.tensor,  # [KV rows, 2 * kv heads, HEAD_SIZE], keys first
    blocks: tl.tensor,  # all the block tables
    block_shift: tl.tensor,  # log2 of the block size
    visible: tl.tensor,  # [tokens, 3]: first, end, tree
    jobs: tl.tensor,  # [jobs, 6]
    partials: tl.tensor,  # [partials, kv heads, ROWS, WIDTH]: sums of weighted values
    scales: tl.tensor,  # [partials, kv heads, ROWS, 2]: their highest score, their total weight
    sinks: tl.tensor,  # [kv heads, GROUP], or None
    output: tl.tensor,  # [tokens, kv heads, GROUP, HEAD_SIZE]
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # HEAD_SIZE, padded to a power of two
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,  # read at a time
) -> None:
    job, kv_head = jobs + 6 * tl.program_id(0), tl.program_id(1)
    first_row, end_row = tl.load(job), tl.load(job + 1)
    first_key, end_key = tl.load(job + 2), tl.load(job + 3)
    table, partial = blocks + tl.load(job + 4), tl.load(job + 5)

    # A tile that is not full repeats its last row, and does not store the repeats.
    is_row = first_row + tl.arange(0, ROWS) < end_row
    rows = tl.minimum(first_row + tl.arange(0, ROWS), end_row - 1)
    tokens, heads = (rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    at = (tokens * token_stride + heads * HEAD_SIZE)[:, None] + columns
    q = tl.load(queries + at, mask=columns < HEAD_SIZE, other=0.0)

    # A token sees the keys from `first` to `end`, and key `end + i` if bit i of `tree` is set.
    first = tl.load(visible + 3 * tokens)
    end = tl.load(visible + 3 * tokens + 1)
    tree = tl.load(visible + 3 * tokens + 2)
    first_common, end_common = tl.max(first), tl.minimum(tl.min(end), end_key)

    peak = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    summed = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(first_key, end_key, KEYS):
        keys = start + tl.arange(0, KEYS)
        is_key = keys < end_key  # Rows beyond may hold NaN, which would survive a weight of zero.
        block = tl.load(table + (keys >> block_shift), mask=is_key, other=0)
        kv_rows = (block << block_shift) + (keys & ((1 << block_shift) - 1))
        # A layer can have more than 2**31 elements.
        key_heads = kv + (kv_rows.to(tl.int64) * (2 * KV_HEADS) + kv_head)[:, None] * HEAD_SIZE
        is_read = is_key[:, None] & (columns < HEAD_SIZE)
        k = tl.load(key_heads + columns, mask=is_read, other=0.0)
        v = tl.load(key_heads + KV_HEADS * HEAD_SIZE + columns, mask=is_read, other=0.0)

        # [ROWS, WIDTH] @ [WIDTH, KEYS]. Without "ieee", float32 would be cut to 10 bits.
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (_LOG2_E * HEAD_SIZE**-0.5)
        if (start < first_common) | (start + KEYS > end_common):
            node = keys[None, :] - end[:, None]
            is_ancestor = (node < 32) & ((tree[:, None] >> (node & 31)) & 1 != 0)
            is_seen = tl.where(node < 0, keys[None, :] >= first[:, None], is_ancestor)
            scores = tl.where(is_seen & is_key[None, :], scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        # [ROWS, KEYS] @ [KEYS, WIDTH]
        summed = tl.dot(weights.to(v.dtype), v, summed * decay[:, None], input_precision="ieee")
        peak = new_peak

    if partial < 0:
        result = summed / _with_sinks(total, peak, sinks, heads)[:, None]
        _store(output, result, first_row, end_row, KV_HEADS, GROUP, HEAD_SIZE, WIDTH, ROWS)
    else:
        slots = (partial * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
        tl.store(partials + slots[:, None] * WIDTH + columns, summed, mask=is_row[:, None])
        tl.store(scales + 2 * slots, peak, mask=is_row)
        tl.store(scales + 2 * slots + 1, total, mask=is_row)


@triton.jit
def merge(
    merges: tl.tensor,  # [tiles, 4]
    partials: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    tile, kv_head = merges + 4 * tl.program_id(0), tl.program_id(1)
    first_row, end_row = tl.load(tile), tl.load(tile + 1)
    rows = tl.minimum(tl.arange(0, ROWS), end_row - first_row - 1)

    peak = tl.full([ROWS], _LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    summed = tl.zeros([ROWS, WIDTH], tl.float32)
    for partial in range(tl.load(tile + 2), tl.load(tile + 3)):
        slots = (partial * KV_HEADS + kv_head) * ROWS + rows
        its_peak, its_total = tl.load(scales + 2 * slots), tl.load(scales + 2 * slots + 1)
        its_sum = tl.load(partials + slots[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
        new_peak = tl.maximum(peak, its_peak)
        weight, decay = tl.exp2(its_peak - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + its_total * weight
        summed = summed * decay[:, None] + its_sum * weight[:, None]
        peak = new_peak
    heads = kv_head * GROUP + (first_row + rows) % GROUP
    result = summed / _with_sinks(total, peak, sinks, heads)[:, None]
    _store(output, result, first_row, end_row, KV_HEADS, GROUP, HEAD_SIZE, WIDTH, ROWS)


@triton.jit
def _with_sinks(total: tl.tensor, peak: tl.tensor, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """A sink is one more key, which has no value."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads) * _LOG2_E - peak)
    return total


@triton.jit
def _store(
    output: tl.tensor,
    result: tl.tensor,  # [ROWS, WIDTH]
    first_row: tl.tensor,
    end_row: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    heads = ((rows // GROUP).to(tl.int64) * KV_HEADS + tl.program_id(1)) * GROUP + rows % GROUP
    is_stored = (rows < end_row) & (columns < HEAD_SIZE)
    tl.store(output + heads * HEAD_SIZE + columns, result, mask=is_stored)
