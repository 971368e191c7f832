"""From a prompt and its options to an engine's request, with every check that needs the model."""

import random
import secrets
from array import array
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from deployments.api.admission import BYTES_PER_CHOICE, BYTES_PER_TOKEN, charge, checkpoint
from deployments.api.answers import Remember
from deployments.api.errors import ApiError, ContextLengthError
from deployments.api.generation import GenerationOptions, SamplingDefaults
from deployments.api.marking import mark_whole
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer, Detokenizer, StopScanner
from deployments.protocol import Request, Sampling

# A temperature or top_p below this means greedy, and could overflow or vanish in float32.
_NEARLY_ZERO = 1e-6


def for_choice(request: Request, index: int, n: int) -> Request:
    """Give a choice its own id and seed. Only a prompt's first choice scores the prompt."""
    if index == 0:
        return request
    # Not seed + index, or requests with neighbouring seeds would share their answers.
    seed = random.Random(f"{request.sampling.seed}:{index}").getrandbits(63)
    return replace(
        request,
        id=f"{request.id}-{index}",
        sampling=replace(request.sampling, seed=seed),
        prompt_logprobs=request.prompt_logprobs and index % n == 0,
    )


def without_prompt(
    options: GenerationOptions,
    model: ServedModel,
    request_id: str,
    grammar: str | None,
    logprobs: int | None,
) -> Request:
    check_tokens(options.stop_token_ids, model, "stop_token_ids")
    check_tokens(options.logit_bias, model, "logit_bias")
    if grammar and options.min_tokens:
        message = "A response format or a forced tool call decides where the answer ends."
        raise ApiError(message, "min_tokens")
    charge(len(grammar or ""))
    stop_tokens = frozenset(options.stop_token_ids)
    if grammar or not options.ignore_eos:  # Once a grammar is met, nothing else can come.
        stop_tokens |= model.stop_tokens
    return Request(
        id=request_id,
        prompt=[],
        hashes=[],
        max_tokens=0,
        sampling=_sampling(options, model, grammar),
        stop_tokens=stop_tokens,
        salt=model.scope(options.cache_salt),
        logprobs=logprobs,
        priority=options.priority,
        marks=mark_whole(options),
        adapter=model.adapter,
        team=model.team,
    )


def with_prompt(
    blank: Request,
    prompt: "array[int]",
    options: GenerationOptions,
    model: ServedModel,
    default_max_tokens: int,
    least_room: int | None = None,  # If this much is left, a limit that does not fit is cut.
) -> Request:
    room, limit = model.max_context - len(prompt), options.token_limit
    if limit is None:
        limit = min(max(default_max_tokens, options.min_tokens), room)
    elif limit > room:
        if least_room is None or room < least_room:
            needed = min(limit, least_room or limit)
            raise ContextLengthError(options.limit_field, model.max_context, len(prompt), needed)
        limit = room
    if options.min_tokens > limit:
        raise ApiError(f"The answer can have at most {limit} tokens.", "min_tokens")
    checkpoint()
    hashes = model.hash_prompt(prompt, blank.salt)
    # An engine cannot run a prompt without making a token. With a limit of 0, it is dropped.
    return replace(blank, prompt=prompt, hashes=hashes, max_tokens=max(limit, 1))


def check_prompt(
    tokens: Sequence[int] | None, model: ServedModel, param: str, needed: int = 1
) -> "array[int]":
    """`tokens` is None for a text that was too long to count. The answer has `needed` tokens."""
    if tokens is None or len(tokens) >= model.max_context:
        count = None if tokens is None else len(tokens)
        raise ContextLengthError(param, model.max_context, count, needed)
    if not tokens:
        raise ApiError("The prompt has no tokens.", param)
    # An array is the tokenizer's, which may know more tokens than the model does.
    check_tokens(
        [int(np.asarray(tokens).max())] if isinstance(tokens, array) else tokens, model, param
    )
    charge(BYTES_PER_TOKEN * len(tokens))
    return array("I", tokens)


def check_tokens(tokens: Collection[int], model: ServedModel, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocab_size:
            message = f"Token id {token} is outside the vocabulary, 0 to {model.vocab_size - 1}."
            raise ApiError(message, param)


def new_answer(
    options: GenerationOptions, detokenizer: Detokenizer, remember: Remember | None = None
) -> Answer:
    charge(BYTES_PER_CHOICE)
    scanner = StopScanner(options.stops)
    return Answer(detokenizer, scanner, options.min_tokens, options.token_limit == 0, remember)


def _sampling(options: GenerationOptions, model: ServedModel, grammar: str | None) -> Sampling:
    given = options.model_dump(include=set(SamplingDefaults.model_fields), exclude_none=True)
    chosen: dict[str, Any] = {"temperature": 1.0, **model.sampling_defaults, **given}
    sampling = Sampling(
        **chosen,
        seed=secrets.randbits(63) if options.seed is None else options.seed % 2**63,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
        min_tokens=options.min_tokens,
        grammar=grammar,
        is_repeatable=options.seed is not None,
    )
    if min(sampling.temperature, sampling.top_p) < _NEARLY_ZERO:
        return replace(sampling, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    return sampling if 0 <= sampling.top_k < model.vocab_size else replace(sampling, top_k=0)
