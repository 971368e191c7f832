"""The OpenAPI description. The routes read and write their own JSON, so FastAPI infers none."""

from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import models_json_schema

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Error(Shape):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None
    code: str | None


class ErrorReply(Shape):
    error: Error


class PromptTokensDetails(Shape):
    cached_tokens: int


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class TokenLogprob(Shape):
    token: str
    logprob: float
    bytes: list[int]


class ChosenTokenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(Shape):
    content: list[ChosenTokenLogprob]
    refusal: None


class CalledFunction(Shape):
    name: str
    arguments: str


class CalledTool(Shape):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(Shape):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[CalledTool] | None = None
    function_call: CalledFunction | None = None


class ChatChoice(Shape):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Shape):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]


class Generated(Shape):
    id: str
    created: int
    model: str
    usage: Usage


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Completion(Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Tokenized(Shape):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Shape):
    prompt: str


class Health(Shape):
    status: Literal["ok", "unavailable"]
    replicas: int


class ModelCard(Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Shape):
    object: Literal["list"]
    data: list[ModelCard]


ERRORS: dict[int | str, Json] = {
    "4XX": {"model": ErrorReply, "description": "The request is refused; `param` names the field."},
    "5XX": {"model": ErrorReply, "description": "The server failed, or no replica is ready."},
}
_EVENTS = {
    "description": "With `stream`, server-sent events in OpenAI's format, ending in `[DONE]`.",
    "content": {"text/event-stream": {"schema": {"type": "string"}}},
}


class Description:
    """Describes routes that read their own bodies, and adds those bodies to an app's schemas."""

    def __init__(self, app: FastAPI) -> None:
        self._bodies: list[type[BaseModel]] = []
        self._generate = app.openapi
        app.openapi = self._openapi  # type: ignore[method-assign]

    def of(self, *bodies: type[BaseModel], reply: type[BaseModel], streams: bool = False) -> Json:
        """Return the arguments for a route's decorator."""
        self._bodies += bodies
        forms = [{"$ref": _REFERENCE.format(model=body.__name__)} for body in bodies]
        content = {"application/json": {"schema": {"anyOf": forms} if forms[1:] else forms[0]}}
        return {
            "responses": {200: {"model": reply, **(_EVENTS if streams else {})}},
            "openapi_extra": {"requestBody": {"required": True, "content": content}},
        }

    def _openapi(self) -> Json:
        document = self._generate()  # FastAPI keeps it, with what is added here.
        schemas = document["components"]["schemas"]
        if self._bodies[0].__name__ not in schemas:
            _, bodies = models_json_schema(
                [(body, "validation") for body in self._bodies], ref_template=_REFERENCE
            )
            schemas |= bodies["$defs"]
        return document
