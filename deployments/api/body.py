"""Reads a request's body, up to a limit."""

from starlette.requests import Request
from starlette.types import Receive, Scope

from deployments.api.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20


async def read_json(scope: Scope, receive: Receive) -> bytes:
    request = Request(scope, receive)
    # A web page can post any other type to a local server without the browser asking first.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        message = "Send the body as JSON, with the header 'Content-Type: application/json'."
        raise ApiError(message, status=415)
    if (declared := request.headers.get("content-length", "")).isdecimal():
        _check_size(float(declared))  # `int` refuses thousands of digits.
    body = bytearray()
    async for piece in request.stream():
        body += piece
        _check_size(len(body))
    return bytes(body)


def _check_size(num_bytes: float) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)
