"""The made-up conversations that show what a template does. Each word is easy to find again."""

import json
from typing import Any

from deployments.api.chat.templates.jinja import Message, Tool

SYSTEM, NOTE, QUESTION, RESULT = "probesystem", "probenote", "probequestion", "proberesult"
REASONING, CONTENT = "probereasoning", "probecontent"
FUNCTIONS = ("probefunctiona", "probefunctionb")
IDS = ("probeidaa", "probeidbb")
KEYS = ("probekeya", "probekeyb")
TEXT, NUMBERS = "probetext", (7531, 8642)

TOOLS: list[Tool] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Probes.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": "Any."} for key in KEYS},
                "required": [],
            },
        },
    }
    for name in FUNCTIONS
]


def says(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def turn(content: str = "", *calls: dict[str, Any], reasoning: str = "") -> Message:
    """Return an assistant's message, with a call for each of the given arguments."""
    message = says("assistant", content)
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        functions = [
            {"name": FUNCTIONS[at], "arguments": json.dumps(arguments, ensure_ascii=False)}
            for at, arguments in enumerate(calls)
        ]
        message["tool_calls"] = [
            {"id": IDS[at], "type": "function", "function": function}
            for at, function in enumerate(functions)
        ]
    return message


def answered(message: Message) -> list[Message]:
    """Return an assistant's message, and a result for each of its calls."""
    ids = [call["id"] for call in message["tool_calls"]]
    return [message, *(says("tool", RESULT) | {"tool_call_id": each} for each in ids)]


def after(word: str, text: str) -> str:
    """Return what follows the last `word`, or "" if there is none."""
    _, found, rest = text.rpartition(word)
    return rest if found else ""


ASKED = [says("user", QUESTION)]
ARGUMENTS = {KEYS[0]: TEXT}
