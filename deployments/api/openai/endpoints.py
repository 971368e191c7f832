"""What differs between the chat and the completions route."""

from typing import Any

from deployments.api.admission import (
    BYTES_PER_CHOICE,
    BYTES_PER_TOKEN,
    charge,
    checkpoint,
    prompt_logprob_bytes,
)
from deployments.api.answers import Remember
from deployments.api.jobs import Choice, Endpoint, Job
from deployments.api.openai.logprobs import LogprobFormat
from deployments.api.openai.schemas import ChatBody, CompletionBody, GenerationBody, Prompt
from deployments.api.openai.writers import ChatWriter, CompletionWriter, Echo, Reply
from deployments.api.prompts import chat_request, completion_requests, for_choice, plan_chat
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer, Detokenizer, StopScanner
from deployments.api.validation import load_object
from deployments.api.windows import token_starts
from deployments.protocol import Request


def engine_request(raw: bytes, model: ServedModel, request_id: str) -> Request:
    """Return the first request that a body of either kind would run. As slow as `prepare`."""
    data = load_object(raw)
    build_job = _completion_job if data.get("messages") is None else _chat_job
    return build_job(data, model, request_id).prompts[0][0].request


def _chat_job(data: dict[str, Any], model: ServedModel, request_id: str) -> Job:
    body = ChatBody.parse(data)
    model.check_name(body.model)
    plan = plan_chat(body, model, body.constraint())
    request, remember = chat_request(body, plan, model, request_id)
    reply = Reply.for_chat(request_id, model.name, body.stream_options.include_usage)
    hidden = (model.special_tokens - plan.visible_tokens) | request.stop_tokens
    logprobs = _logprob_format(model, request.logprobs)
    choices = [
        Choice(
            for_choice(request, index, body.n),
            _answer(body, Detokenizer(model.tokenizer, hidden, mid_text=False), remember),
            ChatWriter(reply, index, logprobs, plan.parser(), legacy=bool(body.functions)),
        )
        for index in range(body.n)
    ]
    return Job([choices], reply, body.stream)


def _completion_job(data: dict[str, Any], model: ServedModel, request_id: str) -> Job:
    body = CompletionBody.parse(data)
    model.check_name(body.model)
    requests = completion_requests(body, model, request_id)
    reply = Reply.for_completion(request_id, model.name, body.stream_options.include_usage)
    hidden = model.special_tokens | requests[0].stop_tokens
    logprobs = _logprob_format(model, body.logprobs)
    prompts = []
    for at, request in enumerate(requests):
        charge(prompt_logprob_bytes(request))
        echo = _echo(body.prompt[at], request, body, model) if body.echo else None
        choices = [
            Choice(
                for_choice(request, index, body.n),
                _answer(body, Detokenizer(model.tokenizer, hidden, mid_text=True)),
                CompletionWriter(reply, index, logprobs, echo),
            )
            for index in range(at * body.n, (at + 1) * body.n)
        ]
        prompts.append(choices)
    return Job(prompts, reply, body.stream)


def _logprob_format(model: ServedModel, num_alternatives: int | None) -> LogprobFormat | None:
    return None if num_alternatives is None else LogprobFormat(model.spellings, num_alternatives)


def _answer(
    body: GenerationBody, detokenizer: Detokenizer, remember: Remember | None = None
) -> Answer:
    charge(BYTES_PER_CHOICE)
    scanner = StopScanner(body.stop)
    return Answer(detokenizer, scanner, body.min_tokens, body.token_limit == 0, remember)


def _echo(given: Prompt, request: Request, body: CompletionBody, model: ServedModel) -> Echo:
    charge(BYTES_PER_TOKEN * len(request.prompt))
    if isinstance(given, str):
        starts = token_starts(model.tokenizer, given, body.add_special_tokens)
        return Echo(given, request.prompt, starts)
    detokenizer, text, offsets = Detokenizer(model.tokenizer, (), mid_text=False), "", []
    for token in given:
        checkpoint()
        offsets.append(len(text))
        text += detokenizer.push(token)
    return Echo(text + detokenizer.flush(), given, offsets)


CHAT = Endpoint("chat", _chat_job)
COMPLETIONS = Endpoint("completions", _completion_job)
