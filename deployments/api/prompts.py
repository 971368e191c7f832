"""From a body to an engine's requests, with every check that needs the model."""

import json
import random
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from deployments.api.admission import BYTES_PER_TOKEN, charge, checkpoint
from deployments.api.answers import Remember
from deployments.api.chat.conversation import Conversation
from deployments.api.chat.planner import ChatPlan
from deployments.api.errors import ApiError
from deployments.api.openai.schemas import (
    ChatBody,
    CompletionBody,
    GenerationBody,
    Prompt,
    SamplingDefaults,
)
from deployments.api.served_model import ServedModel
from deployments.api.validation import check_unicode
from deployments.protocol import Request, Sampling

DEFAULT_COMPLETION_TOKENS = 16
# A prompt's log-probabilities are computed once, but the reply repeats them for each choice.
MAX_ECHOED_LOGPROBS = 2**22
# A temperature or top_p below this means greedy, and could overflow or vanish in float32.
_NEARLY_ZERO = 1e-6


def plan_chat(
    body: Conversation,
    model: ServedModel,
    response_format: dict[str, object] | None,
) -> ChatPlan:
    reply = body if isinstance(body, ChatBody) else None  # `/tokenize` asks for none.
    tools, tool_choice = body.offer()
    parallel = body.parallel_tool_calls and not body.functions  # The older form has one call.
    plan = model.planner.plan(
        [_escaped(message, model) for message in body.history()],
        tools,
        tool_choice,
        parallel,
        response_format,
        body.chat_template_kwargs,
        body.reasoning_effort,
        streamed=bool(reply and reply.stream),
        may_end_early=bool(reply and not (reply.min_tokens or reply.ignore_eos)),
    )
    try:
        check_unicode(plan.text)  # The arguments of a call are JSON, and can hide one in an escape.
    except ValueError:
        raise ApiError("The messages hold a lone surrogate.", "messages") from None
    return plan


def _escaped(message: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    """Users and tools pass on files and web pages, and a call may write one back."""
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [_escaped_call(call, model) for call in calls]}
    if message["role"] not in ("user", "tool"):
        return message
    return message | {
        key: model.escape(message[key]) for key in ("content", "name") if key in message
    }


def _escaped_call(call: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    arguments = call["function"].get("arguments", "{}")
    with suppress(ValueError, RecursionError):  # JSON can spell any character as an escape.
        plain = json.dumps(json.loads(arguments), ensure_ascii=False)
        if "\\" in arguments and model.escape(plain) != plain:
            arguments = plain
    return call | {"function": call["function"] | {"arguments": model.escape(arguments)}}


def chat_request(
    body: ChatBody, plan: ChatPlan, model: ServedModel, request_id: str
) -> tuple[Request, Remember]:
    tokens = model.encode(plan.text, add_special_tokens=False)  # The template has written them.
    prompt = _check_prompt(tokens, model, "messages")
    respelled, remember = model.answers.respell(prompt, body.cache_salt)
    # The model's own tokens can be more, and must not cost the answer its room.
    if len(respelled) + (body.token_limit or 1) <= model.max_context:
        prompt = respelled
    logprobs = body.top_logprobs if body.logprobs else None
    blank = _without_prompt(body, model, request_id, plan.grammar, logprobs)
    return _with_prompt(blank, prompt, body, model, default_max_tokens=model.max_context), remember


def completion_requests(body: CompletionBody, model: ServedModel, request_id: str) -> list[Request]:
    """Return a request for each prompt."""
    constraint = body.constraint()
    grammar = model.planner.grammar_for(constraint) if constraint else None
    blank = _without_prompt(body, model, request_id, grammar, body.logprobs)
    prompts = [_tokenise(prompt, body, model) for prompt in body.prompt]
    if body.echo and body.logprobs is not None:
        blank = replace(blank, prompt_logprobs=True)
        if sum(map(len, prompts)) * body.n * (body.logprobs + 1) > MAX_ECHOED_LOGPROBS:
            message = f"The reply would echo more than {MAX_ECHOED_LOGPROBS} log-probabilities."
            raise ApiError(message, "logprobs")
    return [_with_prompt(blank, each, body, model, DEFAULT_COMPLETION_TOKENS) for each in prompts]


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


def _without_prompt(
    body: GenerationBody,
    model: ServedModel,
    request_id: str,
    grammar: str | None,
    logprobs: int | None,
) -> Request:
    check_tokens(body.stop_token_ids, model, "stop_token_ids")
    check_tokens(body.logit_bias, model, "logit_bias")
    if grammar and body.min_tokens:
        message = "A response format or a forced tool call decides where the answer ends."
        raise ApiError(message, "min_tokens")
    charge(len(grammar or ""))
    stop_tokens = frozenset(body.stop_token_ids)
    if grammar or not body.ignore_eos:  # Once a grammar is met, nothing else can come.
        stop_tokens |= model.stop_tokens
    return Request(
        id=request_id,
        prompt=[],
        hashes=[],
        max_tokens=0,
        sampling=_sampling(body, model, grammar),
        stop_tokens=stop_tokens,
        salt=body.cache_salt,
        logprobs=logprobs,
        priority=body.priority,
    )


def _with_prompt(
    blank: Request,
    prompt: list[int],
    body: GenerationBody,
    model: ServedModel,
    default_max_tokens: int,
) -> Request:
    room, limit = model.max_context - len(prompt), body.token_limit
    if limit is None:
        limit = min(max(default_max_tokens, body.min_tokens), room)
    elif limit > room:
        param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        problem = f"the prompt has {len(prompt)}, which leaves {room} for the answer, not {limit}"
        raise _too_long(model, problem, param)
    if body.min_tokens > limit:
        raise ApiError(f"The answer can have at most {limit} tokens.", "min_tokens")
    checkpoint()
    hashes = model.hasher.hash(prompt, blank.salt)
    # An engine cannot run a prompt without making a token. With a limit of 0, it is dropped.
    return replace(blank, prompt=prompt, hashes=hashes, max_tokens=max(limit, 1))


def _tokenise(prompt: Prompt, body: CompletionBody, model: ServedModel) -> list[int]:
    tokens = model.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
    return _check_prompt(tokens, model, "prompt")


def _check_prompt(tokens: list[int] | None, model: ServedModel, param: str) -> list[int]:
    if tokens is None:
        raise _too_long(model, "the prompt has more", param)
    if len(tokens) >= model.max_context:
        raise _too_long(model, f"the prompt has {len(tokens)}, which leaves none to answer", param)
    if not tokens:
        raise ApiError("The prompt has no tokens.", param)
    check_tokens(tokens, model, param)
    charge(BYTES_PER_TOKEN * len(tokens))
    return tokens


def check_tokens(tokens: Collection[int], model: ServedModel, param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < model.vocab_size:
            message = f"Token id {token} is outside the vocabulary, 0 to {model.vocab_size - 1}."
            raise ApiError(message, param)


def _too_long(model: ServedModel, problem: str, param: str) -> ApiError:
    # Clients such as LiteLLM look for OpenAI's words here.
    message = f"This model's maximum context length is {model.max_context} tokens, and {problem}."
    return ApiError(message, param, code="context_length_exceeded")


def _sampling(body: GenerationBody, model: ServedModel, grammar: str | None) -> Sampling:
    given = body.model_dump(include=set(SamplingDefaults.model_fields), exclude_none=True)
    chosen: dict[str, Any] = {"temperature": 1.0, **model.sampling_defaults, **given}
    sampling = Sampling(
        **chosen,
        seed=secrets.randbits(63) if body.seed is None else body.seed % 2**63,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=body.logit_bias,
        min_tokens=body.min_tokens,
        grammar=grammar,
    )
    if min(sampling.temperature, sampling.top_p) < _NEARLY_ZERO:
        return replace(sampling, temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
    return sampling if 0 <= sampling.top_k < model.vocab_size else replace(sampling, top_k=0)
