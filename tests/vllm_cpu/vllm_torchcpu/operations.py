"""The C++ operations of vLLM's CPU model runner, in torch. vLLM fixes names and argument order.

`requests` maps each row of the batch to its request's index in the runner's tables, and `starts`
has the offset of each row's tokens in the batch.
"""

import torch

OPERATIONS = []


def _operation(function):
    OPERATIONS.append(function)
    return function


def _rows(requests, starts):
    """Yield each row of the batch, with its request and the start and end of its tokens."""
    offsets = starts.tolist()
    for row, request in enumerate(requests.tolist()):
        yield row, request, offsets[row], offsets[row + 1]


@_operation
def init_cpu_memory_env(nodes):
    """Leave NUMA placement to the system."""


@_operation
def gather_block_table_cpu(table, out, requests, num_blocks, num_padded):
    for row, request in enumerate(requests.tolist()):
        count = int(num_blocks[request])
        out[row, :count] = table[request, :count]


@_operation
def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, pad):
    slots.fill_(pad)
    if not enabled:
        return
    for _, request, start, end in _rows(requests, starts):
        own = positions[start:end]
        slots[start:end] = table[request, own // block_size].long() * block_size + own % block_size


@_operation
def prepare_prefill_inputs_cpu(
    input_ids, next_tokens, requests, starts, tokens, prefill_lengths, computed
):
    for _, request, start, end in _rows(requests, starts):
        done, total = int(computed[request]), int(prefill_lengths[request])
        if done < total:
            reached = done + end - start
            input_ids[start:end] = tokens[request, done:reached]
            next_tokens[0, request] = tokens[request, reached] if reached < total else 0


@_operation
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, end in _rows(requests, starts):
        done = int(computed[request])
        lengths[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@_operation
def combine_sampled_and_draft_tokens_cpu(
    input_ids,
    requests,
    last_sampled,
    starts,
    lengths,
    prefill_lengths,
    drafts,
    logit_starts,
    num_logits,
    num_new_tokens,
):
    if num_logits != len(requests) or num_new_tokens != 1:
        raise NotImplementedError("the CPU plugin takes no draft tokens")
    last = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prefill_lengths[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding], 0].to(input_ids.dtype)
    return last


@_operation
def post_update_cpu(
    requests,
    computed,
    last_sampled,
    token_counts,
    sampled,
    num_sampled,
    num_rejected,
    starts,
    tokens,
    lengths,
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : int(num_sampled[row])].tolist():
            last_sampled[request] = tokens[request, int(lengths[request])] = token
            lengths[request] += 1
            if token_counts is not None:
                token_counts[request, token] += 1
        scheduled = 0 if starts is None else starts[row + 1] - starts[row]
        computed[request] += scheduled - num_rejected[row]


@_operation
def gumbel_sample_cpu(
    logits, requests, temperatures, seeds, positions, apply_temperature, drafting, use_fp64
):
    chosen = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if request < 0 or (temperature := float(temperatures[request])) <= 0:
            continue
        # The noise depends on seed and position alone, so the rest of the batch changes nothing.
        seed = hash((int(seeds[request]), int(positions[row]))) % 2**63
        noise = torch.empty(logits.shape[1], dtype=torch.float64)
        noise.exponential_(generator=torch.Generator().manual_seed(seed))
        scaled = logits[row] / temperature if apply_temperature else logits[row]
        chosen[row] = (scaled - noise.log()).argmax()
    return chosen


@_operation
def apply_logit_bias_cpu(
    logits,
    requests,
    positions,
    num_allowed,
    allowed_ids,
    num_biases,
    bias_ids,
    biases,
    min_lengths,
    num_stops,
    may_restore_stops,
    stop_ids,
    check_all_masked,
):
    for row, request in enumerate(requests.tolist()):
        scores = logits[row]
        if count := int(num_allowed[request]):
            allowed = allowed_ids[request, :count]
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept
        if count := int(num_biases[request]):
            scores[bias_ids[request, :count]] += biases[request, :count]
        if (count := int(num_stops[request])) and positions[row] + 1 < min_lengths[request]:
            stops = stop_ids[request, :count]
            kept = scores[stops]
            scores[stops] = -torch.inf
            if check_all_masked and may_restore_stops[request] and scores.isneginf().all():
                scores[stops] = kept


@_operation
def get_prompt_logprobs_token_ids_cpu(num_tokens, starts, requests, computed, tokens):
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for _, request, start, end in _rows(requests, starts):
        following = tokens[request, int(computed[request]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets
