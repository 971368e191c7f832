"""The routes that clients use."""

import time
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.api import tokenizing
from deployments.api.anthropic import description as anthropic
from deployments.api.anthropic.endpoints import MESSAGES, count_tokens
from deployments.api.anthropic.schemas import CountTokensBody, MessagesBody
from deployments.api.backends import Backend, Selection
from deployments.api.credentials import read_caller
from deployments.api.description import Description
from deployments.api.errors import ApiError
from deployments.api.jobs import Services
from deployments.api.openai import description
from deployments.api.openai.endpoints import CHAT, COMPLETIONS
from deployments.api.openai.schemas import ChatBody, CompletionBody
from deployments.api.refusals import refusal
from deployments.api.responses.description import DeletedResponse, ResponseReply
from deployments.api.responses.endpoints import RESPONSES, delete_response, read_response
from deployments.api.responses.schemas import ResponsesBody
from deployments.api.tokenizing import DetokenizeBody, TokenizeChatBody, TokenizePromptBody
from deployments.api.transport import ComputedResponse, FetchedResponse, GenerationResponse


def create_app(services: Services) -> FastAPI:
    app = FastAPI(title="warmslot", redoc_url=None, responses=description.ERRORS)
    takes = Description(app).of
    created = int(time.time())

    def card(name: str, backend: Backend) -> description.ModelCard:
        return description.ModelCard(
            id=name,
            object="model",
            created=created,
            owned_by="warmslot",
            max_model_len=backend.model.max_context,
        )

    @app.post(
        "/v1/chat/completions", **takes(ChatBody, reply=description.ChatCompletion, streams=True)
    )
    async def chat() -> Response:
        """Answer messages, through the model's chat template."""
        return GenerationResponse(services, CHAT)

    @app.post(
        "/v1/completions", **takes(CompletionBody, reply=description.Completion, streams=True)
    )
    async def completions() -> Response:
        """Continue one prompt or several."""
        return GenerationResponse(services, COMPLETIONS)

    @app.post("/v1/responses", **takes(ResponsesBody, reply=ResponseReply, streams=True))
    async def respond() -> Response:
        """Answer items, in the dialect of OpenAI's Responses API."""
        return GenerationResponse(services, RESPONSES)

    @app.get("/v1/responses/{response_id}", responses={200: {"model": ResponseReply}})
    async def get_stored(response_id: str, cache_salt: str = "") -> Response:
        """Return a stored response, to the key or team and the salt that wrote it."""
        return FetchedResponse(services, partial(read_response, response_id, cache_salt))

    @app.delete("/v1/responses/{response_id}", responses={200: {"model": DeletedResponse}})
    async def delete_stored(response_id: str, cache_salt: str = "") -> Response:
        """Forget a stored response."""
        return FetchedResponse(services, partial(delete_response, response_id, cache_salt))

    @app.post(
        "/v1/messages",
        **takes(MessagesBody, reply=anthropic.MessageReply, streams=True, errors=anthropic.ERRORS),
    )
    async def messages() -> Response:
        """Answer messages, in the dialect of Anthropic's Messages API."""
        return GenerationResponse(services, MESSAGES)

    @app.post(
        "/v1/messages/count_tokens",
        **takes(CountTokensBody, reply=anthropic.TokenCount, errors=anthropic.ERRORS),
    )
    async def count() -> Response:
        """Count the tokens of such messages, after the chat template."""
        return ComputedResponse(services, count_tokens)

    @app.post(
        "/tokenize", **takes(TokenizePromptBody, TokenizeChatBody, reply=description.Tokenized)
    )
    async def tokenize() -> Response:
        """Return the tokens of a prompt, or of messages after the chat template."""
        return ComputedResponse(services, tokenizing.tokenize)

    @app.post("/detokenize", **takes(DetokenizeBody, reply=description.Detokenized))
    async def detokenize() -> Response:
        """Return the text of tokens, special ones included."""
        return ComputedResponse(services, tokenizing.detokenize)

    @app.get("/v1/models")
    async def list_models(request: Request) -> description.ModelList:
        names = Selection(services.backends, read_caller(request.scope)).names()
        listed = ((name, backend) for name, (backend, _) in names.items() if name != "*")
        cards = [card(name, backend) for name, backend in listed if isinstance(backend, Backend)]
        return description.ModelList(object="list", data=cards)

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> description.ModelCard:
        selection = Selection(services.backends, read_caller(request.scope))
        meant = selection.choose(name).name
        is_listed = name != "*" and name in selection.names()
        return card(name if is_listed else meant, selection.backend)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return refusal(error, request.scope)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return refusal(ApiError(message, status=error.status_code), request.scope, error.headers)

    return app
