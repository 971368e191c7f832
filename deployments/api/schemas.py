"""Request bodies, and every check that needs no model."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)

from deployments.api.errors import ApiError

# Stop strings are searched for on the event loop, which all streams share.
MAX_STOPS = 32
MAX_STOP_LENGTH = 256

Unsupported = dict[str, tuple[object, ...]]


def _check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start} is a lone surrogate") from None
    return text


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind != "text":
            raise ValueError(f"Parts of type {kind[:40]!r} are not supported, only text")
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'Part {index} should be {{"type": "text", "text": "..."}}')
    return "\n".join(part["text"] for part in content)


def _check_prompt(prompt: object) -> str | list[int]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("Several prompts in one request are not supported")
        prompt = prompt[0]
    if not isinstance(prompt, str | list):
        raise ValueError("Input should be a string or a list of token ids")
    if not prompt:
        raise ValueError("The prompt is empty")
    if isinstance(prompt, str):
        return _check_unicode(prompt)
    if set(map(type, prompt)) != {int}:
        raise ValueError("Token ids should be integers")
    return prompt


Text = Annotated[str, AfterValidator(_check_unicode)]
StopString = Annotated[Text, Field(max_length=MAX_STOP_LENGTH)]


class Schema(BaseModel):
    """A JSON object in which null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    # Fields that would change the answer, each with the values at which it does not.
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("Input should be a JSON object")
        given = {name: value for name, value in data.items() if value is not None}
        for name, value in given.items():
            neutral = cls.unsupported.get(name)
            if neutral is not None and value not in neutral:
                raise _UnsupportedFieldError(name, neutral)
        return given


class _UnsupportedFieldError(ValueError):
    def __init__(self, name: str, neutral: tuple[object, ...]) -> None:
        advice = f" or set it to {json.dumps(neutral[0])}" if neutral else ""
        super().__init__(f"This field is not supported; leave it out{advice}")
        self.name = name


class StreamOptions(Schema):
    include_usage: bool = False


class GenerationBody(Schema):
    """The fields that chat and completions share."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**63)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[StopString] = Field([], max_length=MAX_STOPS, fail_fast=True)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    unsupported: ClassVar[Unsupported] = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "logit_bias": ({},),
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        # vLLM's extensions, which tools written for it send.
        "repetition_penalty": (1,),
        "top_k": (0, -1),
        "min_p": (0,),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "cache_salt": ("",),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "structured_outputs": ({},),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
    }

    @field_validator("stop", mode="before")
    @classmethod
    def _list_single_stop(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        """Read a request body, or raise an `ApiError` that names the first bad field."""
        try:
            # pydantic's own parser refuses a lone surrogate without saying in which field.
            data = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}") from None
        if not isinstance(data, dict):
            raise ApiError("The body should be a JSON object.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _first_fault(error) from None


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_join_parts)]
    name: Text | None = None

    unsupported: ClassVar[Unsupported] = {"tool_calls": ([],), "function_call": (), "audio": ()}

    def for_template(self) -> dict[str, Any]:
        # Templates know OpenAI's "developer" by its older name.
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, fail_fast=True)

    unsupported: ClassVar[Unsupported] = GenerationBody.unsupported | {
        "logprobs": (False,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "reasoning_effort": (),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "documents": ([],),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
    }


class CompletionBody(GenerationBody):
    prompt: Annotated[str | list[int], PlainValidator(_check_prompt)]

    unsupported: ClassVar[Unsupported] = GenerationBody.unsupported | {
        "logprobs": (),  # Here even 0 asks for those of the chosen tokens.
        "suffix": ("",),
        "prompt_embeds": (),
        "add_special_tokens": (True,),
    }


def _first_fault(error: ValidationError) -> ApiError:
    fault = error.errors(include_input=False)[0]
    path, cause, code = fault["loc"], fault.get("ctx", {}).get("error"), None
    if isinstance(cause, _UnsupportedFieldError):
        path, code = (*path, cause.name), "unsupported_parameter"
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return ApiError(f"{cause or fault['msg']}.", param.removeprefix("."), code=code)
