"""The routes of OpenAI's API."""

import time

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.api.endpoints import CHAT, COMPLETIONS
from deployments.api.errors import ApiError
from deployments.api.exchange import Exchange
from deployments.api.observer import Observer
from deployments.api.served_model import ServedModel
from deployments.engine.interface import Engine


def create_app(engine: Engine, model: ServedModel, observer: Observer) -> FastAPI:
    # The routes read their own bodies, so a generated description would show none.
    app = FastAPI(title="warmslot", openapi_url=None)
    card: dict[str, object] = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "warmslot",
        "max_model_len": model.max_context,
    }

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(CHAT, engine, model, observer)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(COMPLETIONS, engine, model, observer)

    @app.get("/v1/models")
    async def list_models() -> dict[str, object]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, object]:
        model.check_name(name)
        return card

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.to_response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        return ApiError(message, status=error.status_code).to_response(error.headers)

    return app
