"""Messages and tools in every form that OpenAI has had, reduced to today's."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from deployments.api.chat.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Conversation,
    ToolName,
    make_call,
    make_message,
    make_tool,
)
from deployments.api.chat.parts import JoinedText, with_placeholders
from deployments.api.chat.templates.effort import Effort
from deployments.api.validation import FieldError, JsonObject, Schema, Text, Unsupported

_OTHER_REASONING_FIELDS = ("thinking", "reasoning_text", "reasoning_details", "thinking_blocks")
_MAX_BLOCK_DEPTH = 4

Json = dict[str, Any]


def _is_reasoning(part: object) -> bool:
    kinds = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
    return isinstance(part, dict) and part.get("type") in kinds


def _text_in(blocks: object, depth: int = 0) -> str:
    if isinstance(blocks, list) and depth < _MAX_BLOCK_DEPTH:
        return "".join(_text_in(block, depth + 1) for block in blocks)
    if isinstance(blocks, dict) and depth < _MAX_BLOCK_DEPTH:
        return _text_in(blocks.get("thinking") or blocks.get("text"), depth + 1)
    return blocks if isinstance(blocks, str) else ""


class FunctionCall(Schema):
    name: Text
    arguments: Text = "{}"


class ToolCall(Schema):
    id: Text
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: JoinedText | None = None
    name: Text | None = None
    refusal: Text | None = None
    reasoning_content: Text | None = None
    reasoning: Text | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: Text | None = None
    function_call: FunctionCall | None = None

    unsupported: ClassVar[Unsupported] = {"audio": ()}

    @model_validator(mode="before")
    @classmethod
    def _leave_out_media(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("role") in ("tool", "function"):
            return fields | {"content": with_placeholders(fields.get("content"))}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _gather_reasoning(cls, fields: Any) -> Any:
        """Each client has its own place for it: a field, a list of blocks, or parts of content."""
        if not isinstance(fields, dict) or fields.get("role") != "assistant":
            return fields
        places = [fields.get(name) for name in _OTHER_REASONING_FIELDS]
        if isinstance(parts := fields.get("content"), list):
            places.append(list(filter(_is_reasoning, parts)))
            fields = fields | {"content": [part for part in parts if not _is_reasoning(part)]}
        if fields.get("reasoning_content") or fields.get("reasoning"):
            return fields
        return fields | {
            "reasoning_content": next(
                filter(None, map(_text_in, places)), fields.get("reasoning_content")
            )
        }

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise FieldError("content", "Field required")
        if self.role == "tool" and self.tool_call_id is None:
            raise FieldError("tool_call_id", "Field required")
        if self.role != "assistant" and (self.tool_calls or self.function_call):
            name = "tool_calls" if self.tool_calls else "function_call"
            raise FieldError(name, "Only an assistant's message can call a tool")
        return self

    def for_template(self, legacy_call_id: str) -> Json:
        made = [(call.id, call.function) for call in self.tool_calls]
        made += [(legacy_call_id, self.function_call)] if self.function_call else []
        return make_message(
            self.role,
            self.content or self.refusal,
            self.name,
            self.reasoning_content or self.reasoning,
            [make_call(call_id, function.name, function.arguments) for call_id, function in made],
            legacy_call_id if self.role == "function" else self.tool_call_id,
        )


class FunctionName(Schema):
    name: ToolName


class Function(FunctionName):
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"]
    function: Function


class NamedTool(Schema):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Schema):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class ToolChoice(Schema):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if self.type in ("function", "allowed_tools") and getattr(self, self.type) is None:
            raise FieldError(self.type, "Field required")
        return self

    def for_planner(self) -> str | Json:
        if self.type in ("function", "allowed_tools"):
            return self.model_dump(include={"type", self.type})
        return self.type


def _read_tool_choice(choice: object) -> object:
    return {"type": choice} if isinstance(choice, str) else choice


def _read_function_choice(choice: object) -> object:
    return {"type": choice} if isinstance(choice, str) else {"type": "function", "function": choice}


AnyToolChoice = Annotated[
    ToolChoice,
    BeforeValidator(
        _read_tool_choice, json_schema_input_type=Literal["none", "auto", "required"] | ToolChoice
    ),
]
FunctionChoice = Annotated[
    ToolChoice,
    BeforeValidator(
        _read_function_choice, json_schema_input_type=Literal["none", "auto"] | FunctionName
    ),
]


class ChatFields(Schema):
    """The fields that go into a chat template."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    functions: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: FunctionChoice | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: JsonObject = Field({})

    unsupported: ClassVar[Unsupported] = {
        "chat_template": (),
        "documents": ([],),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    @model_validator(mode="after")
    def _check_one_form(self) -> Self:
        if self.tools and self.functions:
            raise FieldError("functions", "Give either tools or functions, not both")
        return self

    def history(self) -> list[Json]:
        messages, num_legacy_calls = [], 0
        for message in self.messages:
            # The older form has no ids: a result belongs to the call before it.
            num_legacy_calls += message.function_call is not None
            messages.append(message.for_template(f"call{num_legacy_calls:05}"))
        return messages

    def conversation(self, response_format: Json | None = None) -> Conversation:
        functions = self.functions or [tool.function for tool in self.tools]
        choice = self.tool_choice or self.function_call
        return Conversation(
            self.history(),
            [make_tool(f.name, f.description, f.parameters, f.strict) for f in functions],
            choice.for_planner() if choice else None,
            self.parallel_tool_calls and not self.functions,  # The older form has one call.
            response_format,
            self.reasoning_effort,
            self.chat_template_kwargs,
        )
