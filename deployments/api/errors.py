"""Errors in OpenAI's shape."""

import json
import logging
from collections.abc import Mapping

from starlette.responses import Response

from deployments.protocol import (
    EngineError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)

logger = logging.getLogger(__name__)

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    """A failure to tell the client about. `param` is the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = _HEADERS.get(status, {})

    def to_json(self) -> str:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})  # ASCII, so even a lone surrogate can be quoted

    def to_response(self, headers: Mapping[str, str] | None = None) -> Response:
        return Response(self.to_json(), self.status, headers or self.headers, "application/json")


def explain(error: Exception, request_id: str) -> ApiError:
    """Turn any failure into what the client is told, and log those that are the server's fault."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InvalidRequestError):
        return ApiError(str(error))
    if isinstance(error, OverloadedError):
        return ApiError(str(error) or "Every queue is full.", status=429, code="overloaded")
    if isinstance(error, UnavailableError):
        return ApiError(str(error) or "No replica is available.", status=503, code="unavailable")
    logger.error("Request %s failed", request_id, exc_info=error)
    if isinstance(error, EngineError):
        return ApiError(str(error) or "The engine failed.", status=500, code="engine_error")
    return ApiError(f"Internal error. The server's log has it under {request_id}.", status=500)
