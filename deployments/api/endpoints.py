"""What differs between the chat and the completions route."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from deployments.api.observer import Route
from deployments.api.replies import ChatReply, CompletionReply, Reply
from deployments.api.requests import chat_request, completion_request
from deployments.api.schemas import ChatBody, CompletionBody, GenerationBody
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer, Detokenizer, StopScanner
from deployments.engine.interface import Request

Body = TypeVar("Body", bound=GenerationBody)


@dataclass(frozen=True)
class Job:
    """A request that passed every check, and the means to answer it."""

    request: Request
    answer: Answer
    reply: Reply
    stream: bool


@dataclass(frozen=True)
class Endpoint(Generic[Body]):
    route: Route
    schema: type[Body]
    build_request: Callable[[Body, ServedModel, str], Request]
    reply: type[Reply]
    continues_prompt: bool

    def prepare(self, raw: bytes, model: ServedModel, request_id: str) -> Job:
        """Parse, template, tokenise and hash, or raise `ApiError`. Too slow for the event loop."""
        body = self.schema.parse(raw)
        model.check_name(body.model)
        request = self.build_request(body, model, request_id)
        hidden = model.special_tokens | request.stop_tokens
        detokenizer = Detokenizer(model.tokenizer, hidden, mid_text=self.continues_prompt)
        reply = self.reply(request_id, model.name, body.stream_options.include_usage)
        return Job(request, Answer(detokenizer, StopScanner(body.stop)), reply, body.stream)


CHAT = Endpoint("chat", ChatBody, chat_request, ChatReply, continues_prompt=False)
COMPLETIONS = Endpoint(
    "completions", CompletionBody, completion_request, CompletionReply, continues_prompt=True
)
