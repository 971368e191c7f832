"""Which functions a reply may call, and which of them a grammar has to enforce."""

from typing import Any

from deployments.api.chat.templates.jinja import Tool
from deployments.api.errors import ApiError

ToolChoice = str | dict[str, Any] | None


def callable_functions(
    tools: list[Tool], choice: ToolChoice
) -> tuple[dict[str, dict[str, Any]], bool]:
    """Return the functions that the reply may call, by name, and whether it must call one."""
    if any("function" not in tool for tool in tools):
        raise ApiError("Only functions are supported.", "tools")
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if len(functions) < len(tools):
        raise ApiError("Two tools have the same name.", "tools")
    if isinstance(choice, dict):
        allowed = choice.get("allowed_tools") or {"mode": "required", "tools": [choice]}
        try:
            names = [tool["function"]["name"] for tool in allowed["tools"]]
            functions, choice = {name: functions[name] for name in names}, allowed["mode"]
        except (KeyError, TypeError):
            raise ApiError("It must name a function that is in tools.", "tool_choice") from None
    if choice == "required" and not functions:
        raise ApiError("A call is required, but there are no tools.", "tool_choice")
    return ({} if choice == "none" else functions), choice == "required"


def only_strict(functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Let the others take any arguments. If none is strict, there is nothing to enforce."""
    if not any(function.get("strict") for function in functions):
        return []
    free = {"parameters": {"type": "object"}}
    return [function if function.get("strict") else function | free for function in functions]
