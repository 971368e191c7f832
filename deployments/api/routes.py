"""The routes of OpenAI's API."""

import asyncio
import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from deployments.api import tokenizing
from deployments.api.body import read_json
from deployments.api.deadlines import Deadlines
from deployments.api.errors import ApiError
from deployments.api.jobs import Observer
from deployments.api.openai import description
from deployments.api.openai.endpoints import CHAT, COMPLETIONS
from deployments.api.openai.schemas import ChatBody, CompletionBody
from deployments.api.served_model import ServedModel
from deployments.api.tokenizing import DetokenizeBody, TokenizeChatBody, TokenizePromptBody
from deployments.api.transport import CLIENT_LEFT, GenerationResponse
from deployments.protocol import Engine


def create_app(
    engine: Engine,
    model: ServedModel,
    observer: Observer,
    deadlines: Deadlines | None = None,
    is_full: Callable[[], bool] = lambda: False,
) -> FastAPI:
    deadlines = deadlines or Deadlines()
    app = FastAPI(title="warmslot", redoc_url=None)
    takes = description.Description(app).of
    card = description.ModelCard(
        id=model.name,
        object="model",
        created=int(time.time()),
        owned_by="warmslot",
        max_model_len=model.max_context,
    )

    @app.post(
        "/v1/chat/completions", **takes(ChatBody, reply=description.ChatCompletion, streams=True)
    )
    async def chat() -> Response:
        """Answer messages, through the model's chat template."""
        return GenerationResponse(CHAT, engine, model, observer, deadlines, is_full)

    @app.post(
        "/v1/completions", **takes(CompletionBody, reply=description.Completion, streams=True)
    )
    async def completions() -> Response:
        """Continue one prompt or several."""
        return GenerationResponse(COMPLETIONS, engine, model, observer, deadlines, is_full)

    @app.post(
        "/tokenize", **takes(TokenizePromptBody, TokenizeChatBody, reply=description.Tokenized)
    )
    async def tokenize(request: Request) -> Response:
        """Return the tokens of a prompt, or of messages after the chat template."""
        return await answer_in_thread(tokenizing.tokenize, request)

    @app.post("/detokenize", **takes(DetokenizeBody, reply=description.Detokenized))
    async def detokenize(request: Request) -> Response:
        """Return the text of tokens, special ones included."""
        return await answer_in_thread(tokenizing.detokenize, request)

    async def answer_in_thread(
        work: Callable[[bytes, ServedModel], str], request: Request
    ) -> Response:
        async with deadlines.limit():
            raw = await read_json(request.scope, request.receive)
        return Response(await asyncio.to_thread(work, raw, model), media_type="application/json")

    @app.get("/v1/models")
    async def list_models() -> description.ModelList:
        return description.ModelList(object="list", data=[card])

    @app.get("/v1/models/{name:path}", responses=description.ERRORS)
    async def get_model(name: str) -> description.ModelCard:
        model.check_name(name)
        return card

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.to_response()

    @app.exception_handler(ClientDisconnect)
    async def give_up(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_LEFT)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return ApiError(message, status=error.status_code).to_response(error.headers)

    return app
