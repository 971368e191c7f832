"""How a body is read, and how its first fault is named."""

import json
from collections.abc import Callable, Mapping
from functools import reduce
from operator import or_
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    model_validator,
)

from deployments.api.admission import current_ticket
from deployments.api.errors import ApiError

# Templates, grammars and serialisers all recurse over what a client sent.
MAX_DEPTH = 64
# Parsed, a body of tiny values takes twenty times its size, and holds the GIL for seconds.
MAX_STRUCTURE = 500_000  # of the characters [ { :
MAX_COMMAS = 2**22

Unsupported = dict[str, tuple[object, ...]]
_NOT_SIGNS = bytes(set(range(256)) - set(b"[{:,"))


def check_unicode(text: str) -> str:
    if text.isascii():  # Python knows this without reading or copying the text.
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"Character {error.start} is a lone surrogate") from None
    return text


def _check_json(value: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("Input holds a lone surrogate, or a number that is not finite") from None
    return value


Text = Annotated[str, AfterValidator(check_unicode)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_check_json)]


class FieldError(ValueError):
    """Raised by a check of a whole object, to blame one of its fields."""

    def __init__(self, name: str, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.name = name
        self.code = code


# A JSON object in which null means absent, and unknown fields are ignored.
class Schema(BaseModel):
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
                advice = f" or set it to {json.dumps(neutral[0])}" if neutral else ""
                message = f"This field is not supported; leave it out{advice}"
                raise FieldError(name, message, "unsupported_parameter")
        return given

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        """Check a body, or raise an `ApiError` that names the first bad field."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _first_fault(error) from None

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, by_alias=True)


def by_type(
    kinds: Mapping[str, type[Schema]],
    otherwise: Callable[[str], None],  # raises `ValueError`, unless the type is to be ignored
    default: Callable[[dict[str, Any]], str] = lambda _: "",  # for an object without a type
) -> PlainValidator:
    """Read an object as the schema that its `type` names, or as None if that type is ignored."""

    def read(data: object) -> Schema | None:
        if not isinstance(data, dict):
            raise ValueError("Input should be a JSON object")
        kind = data.get("type") or default(data)
        if not (kind and isinstance(kind, str)):
            raise FieldError("type", "Input should be a string")
        if kind in kinds:
            return kinds[kind].model_validate(data | {"type": kind})
        otherwise(kind)
        return None

    return PlainValidator(read, json_schema_input_type=reduce(or_, kinds.values()))


def load_object(raw: bytes) -> dict[str, Any]:
    signs = raw.translate(None, _NOT_SIGNS)  # One pass is quicker than four.
    num_brackets, num_commas = signs.count(b"[") + signs.count(b"{"), signs.count(b",")
    num_structural = len(signs) - num_commas
    if num_structural > MAX_STRUCTURE or num_commas > MAX_COMMAS:
        limits = f"{MAX_STRUCTURE} opening brackets and colons, and {MAX_COMMAS} commas"
        raise ApiError(f"The body has too many values: the limits are {limits}.", status=413)
    if ticket := current_ticket.get():
        # The bytes, their text, its strings and a template's output; then each object and value.
        estimate = 6 * len(raw) + 300 * num_structural + 40 * num_commas
        # The limits above bound what any one body takes, so an idle server accepts it.
        most = ticket.budget.max_bytes() * 3 // 8
        ticket.body.add(max(0, min(estimate, most) - ticket.body.size))
    too_deep = ApiError(f"The body's JSON is nested more than {MAX_DEPTH} deep.")
    try:
        # pydantic's own parser refuses a lone surrogate without saying in which field.
        data = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError("The body should be a JSON object.")
    # Counting brackets spares a long list of token ids the walk.
    if num_brackets > MAX_DEPTH and _is_too_deep(data):
        raise too_deep
    return data


def _is_too_deep(data: dict[str, Any]) -> bool:
    level: list[Any] = [data]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if isinstance(child, (dict, list))
        ]
    return bool(level)


def _first_fault(error: ValidationError) -> ApiError:
    fault = error.errors(include_input=False)[0]
    path, cause, code = fault["loc"], fault.get("ctx", {}).get("error"), None
    if isinstance(cause, FieldError):
        path, code = (*path, cause.name), cause.code
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return ApiError(f"{cause or fault['msg']}.", param.removeprefix(".") or None, code=code)
