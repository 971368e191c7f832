"""What differs between the chat and the completions route."""

from array import array
from dataclasses import replace
from typing import Any

from deployments.api.admission import BYTES_PER_TOKEN, charge, checkpoint, prompt_logprob_bytes
from deployments.api.chat_job import prepare_turn
from deployments.api.errors import ApiError
from deployments.api.jobs import Choice, Endpoint, Job
from deployments.api.openai.logprobs import LogprobFormat
from deployments.api.openai.schemas import ChatBody, CompletionBody, Prompt
from deployments.api.openai.writers import ChatWriter, ChoicesReply, CompletionWriter, Echo
from deployments.api.prompts import (
    check_prompt,
    for_choice,
    new_answer,
    with_prompt,
    without_prompt,
)
from deployments.api.served_model import ServedModel
from deployments.api.text import Detokenizer
from deployments.api.windows import token_starts
from deployments.protocol import Request

DEFAULT_COMPLETION_TOKENS = 16
# A prompt's log-probabilities are computed once, but the reply repeats them for each choice.
MAX_ECHOED_LOGPROBS = 2**22


def engine_request(data: dict[str, Any], model: ServedModel, request_id: str) -> Request:
    """Return the first request that a body of either kind would run. As slow as its route."""
    build_job = _completion_job if data.get("messages") is None else _chat_job
    return build_job(data, model, request_id).prompts[0][0].request


def _chat_job(data: dict[str, Any], model: ServedModel, request_id: str) -> Job:
    body = ChatBody.parse(data)
    conversation, top = body.conversation(body.constraint()), body.top_logprobs
    turn = prepare_turn(
        conversation, body, model, request_id, body.stream, top if body.logprobs else None
    )
    reply = ChoicesReply.for_chat(request_id, model.name, body.stream_options.include_usage)
    logprobs = _logprob_format(model, turn.request.logprobs)
    parsers = [turn.transcript, *(turn.plan.parser() for _ in range(1, body.n))]
    choices = [
        Choice(
            for_choice(turn.request, index, body.n),
            turn.new_answer(),
            ChatWriter(reply, index, logprobs, parser, legacy=bool(body.functions)),
        )
        for index, parser in enumerate(parsers)
    ]
    return Job([choices], reply, body.stream, turn)


def _completion_job(data: dict[str, Any], model: ServedModel, request_id: str) -> Job:
    body = CompletionBody.parse(data)
    requests = _completion_requests(body, model, request_id)
    reply = ChoicesReply.for_completion(request_id, model.name, body.stream_options.include_usage)
    hidden = model.special_tokens | requests[0].stop_tokens
    logprobs = _logprob_format(model, body.logprobs)
    prompts = []
    for at, request in enumerate(requests):
        charge(prompt_logprob_bytes(request))
        echo = _echo(body.prompt[at], request, body, model) if body.echo else None
        choices = [
            Choice(
                for_choice(request, index, body.n),
                new_answer(body, Detokenizer(model.tokenizer, hidden, mid_text=True)),
                CompletionWriter(reply, index, logprobs, echo),
            )
            for index in range(at * body.n, (at + 1) * body.n)
        ]
        prompts.append(choices)
    return Job(prompts, reply, body.stream)


def _logprob_format(model: ServedModel, num_alternatives: int | None) -> LogprobFormat | None:
    return None if num_alternatives is None else LogprobFormat(model.spellings, num_alternatives)


def _completion_requests(
    body: CompletionBody, model: ServedModel, request_id: str
) -> list[Request]:
    """Return a request for each prompt."""
    constraint = body.constraint()
    grammar = model.planner.grammar_for(constraint) if constraint else None
    blank = without_prompt(body, model, request_id, grammar, body.logprobs)
    prompts = [_tokenise(prompt, body, model) for prompt in body.prompt]
    if body.echo and body.logprobs is not None:
        blank = replace(blank, prompt_logprobs=True)
        if sum(map(len, prompts)) * body.n * (body.logprobs + 1) > MAX_ECHOED_LOGPROBS:
            message = f"The reply would echo more than {MAX_ECHOED_LOGPROBS} log-probabilities."
            raise ApiError(message, "logprobs")
    return [with_prompt(blank, each, body, model, DEFAULT_COMPLETION_TOKENS) for each in prompts]


def _tokenise(prompt: Prompt, body: CompletionBody, model: ServedModel) -> "array[int]":
    if not isinstance(prompt, str):
        return check_prompt(prompt, model, "prompt")
    tokens = model.encode_prompt(prompt, model.scope(body.cache_salt), body.add_special_tokens)
    return check_prompt(tokens, model, "prompt")


def _echo(given: Prompt, request: Request, body: CompletionBody, model: ServedModel) -> Echo:
    charge(BYTES_PER_TOKEN * len(request.prompt))
    if isinstance(given, str):
        starts = token_starts(model.tokenizer, given, body.add_special_tokens)
        return Echo(given, list(request.prompt), starts)
    detokenizer, text, offsets = Detokenizer(model.tokenizer, (), mid_text=False), "", []
    for token in given:
        checkpoint()
        offsets.append(len(text))
        text += detokenizer.push(token)
    return Echo(text + detokenizer.flush(), given, offsets)


CHAT = Endpoint.of("chat", _chat_job)
COMPLETIONS = Endpoint.of("completions", _completion_job)
