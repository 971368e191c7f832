"""From a body to an engine's request, with every check that needs the model."""

import secrets

from deployments.api.errors import ApiError
from deployments.api.schemas import ChatBody, CompletionBody, GenerationBody
from deployments.api.served_model import ServedModel
from deployments.engine.interface import Request, Sampling

DEFAULT_COMPLETION_TOKENS = 16
# A temperature or top_p below this means greedy, and could overflow or vanish in float32.
_NEARLY_ZERO = 1e-6


def chat_request(body: ChatBody, model: ServedModel, request_id: str) -> Request:
    text = model.render_chat([message.for_template() for message in body.messages])
    tokens = model.encode(text, add_special_tokens=False)  # The template has written them.
    prompt = _check_prompt(tokens, model, "messages")
    return _request(body, model, request_id, prompt, default_max_tokens=model.max_context)


def completion_request(body: CompletionBody, model: ServedModel, request_id: str) -> Request:
    given = body.prompt
    tokens = model.encode(given, add_special_tokens=True) if isinstance(given, str) else given
    prompt = _check_prompt(tokens, model, "prompt")
    return _request(body, model, request_id, prompt, DEFAULT_COMPLETION_TOKENS)


def _request(
    body: GenerationBody,
    model: ServedModel,
    request_id: str,
    prompt: list[int],
    default_max_tokens: int,
) -> Request:
    room = model.max_context - len(prompt)
    asked = body.max_completion_tokens or body.max_tokens
    if asked and asked > room:
        param = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
        problem = f"the prompt has {len(prompt)}, which leaves {room} for the answer, not {asked}"
        raise _too_long(model, problem, param)
    return Request(
        id=request_id,
        prompt=prompt,
        hashes=model.hasher.hash(prompt),
        max_tokens=asked or min(default_max_tokens, room),
        sampling=_sampling(body),
        stop_tokens=frozenset() if body.ignore_eos else model.stop_tokens,
    )


def _check_prompt(tokens: list[int] | None, model: ServedModel, param: str) -> list[int]:
    if tokens is None:
        raise _too_long(model, "the prompt has more", param)
    if len(tokens) >= model.max_context:
        raise _too_long(model, f"the prompt has {len(tokens)}, which leaves none to answer", param)
    if not tokens:
        raise ApiError("The prompt has no tokens.", param)
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < model.vocab_size:
            message = f"Token id {token} is outside the vocabulary, 0 to {model.vocab_size - 1}."
            raise ApiError(message, param)
    return tokens


def _too_long(model: ServedModel, problem: str, param: str) -> ApiError:
    # Clients such as LiteLLM look for OpenAI's words here.
    message = f"This model's maximum context length is {model.max_context} tokens, and {problem}."
    return ApiError(message, param, code="context_length_exceeded")


def _sampling(body: GenerationBody) -> Sampling:
    seed = secrets.randbits(63) if body.seed is None else body.seed % 2**63
    if min(body.temperature, body.top_p) < _NEARLY_ZERO:
        return Sampling(seed=seed)
    return Sampling(body.temperature, body.top_p, seed)
