"""The routes of OpenAI's API."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.api import tokenizing
from deployments.api.errors import ApiError
from deployments.api.jobs import Services
from deployments.api.openai import description
from deployments.api.openai.endpoints import CHAT, COMPLETIONS
from deployments.api.openai.schemas import ChatBody, CompletionBody
from deployments.api.tokenizing import DetokenizeBody, TokenizeChatBody, TokenizePromptBody
from deployments.api.transport import ComputedResponse, GenerationResponse


def create_app(services: Services) -> FastAPI:
    app = FastAPI(title="warmslot", redoc_url=None, responses=description.ERRORS)
    takes = description.Description(app).of
    model, created = services.model, int(time.time())

    def card() -> description.ModelCard:
        return description.ModelCard(
            id=model.name,
            object="model",
            created=created,
            owned_by="warmslot",
            max_model_len=model.max_context,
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
    async def list_models() -> description.ModelList:
        return description.ModelList(object="list", data=[card()])

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> description.ModelCard:
        model.check_name(name)
        return card()

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.to_response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return ApiError(message, status=error.status_code).to_response(error.headers)

    return app
