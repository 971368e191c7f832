"""Reads a reply by a `response_template`, with transformers' parser.

That parser gives a call only once it is whole, so it serves where our own description of the
format would disagree with the declared one.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from deployments.api.chat.replies.markup import trailing_space
from deployments.api.chat.replies.pieces import CallIds, Content, Piece, Reasoning, ToolCall
from deployments.api.chat.replies.values import to_json

_REASONING_FIELDS = {"reasoning_content", "reasoning", "thinking"}


class ResponseTemplate:
    def __init__(self, spec: Any) -> None:
        """Raise `ValueError` if `spec` is no response template."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            self.loaded = load_response_template(spec)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"the response template is not valid: {error}") from None
        self._text = json.dumps(spec, ensure_ascii=False).replace("\\", "")
        self.has_reasoning = not _REASONING_FIELDS.isdisjoint(self.loaded.fields)
        self.has_calls = "tool_calls" in self.loaded.fields

    def mentions(self, token: str) -> bool:
        return token.replace("\\", "") in self._text

    def turn_so_far(self, prompt: str) -> str:
        """Return the end of a prompt from the last start anchor on, if that is near its end."""
        ending = prompt[-512:]
        anchors = list(self.loaded.start_anchor_re.finditer(ending))
        return ending[anchors[-1].start() :] if anchors else ""


class DeclaredParser:
    def __init__(
        self,
        template: ResponseTemplate,
        prefix: str,
        functions: Mapping[str, Any],  # each one's schema, by name
        parallel: bool,
        ids: CallIds,
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        tools: list[Any] = [
            {"type": "function", "function": {"name": name, "parameters": schema or {}}}
            for name, schema in functions.items()
        ]
        self._parser: Any = ResponseParser(template.loaded, prefix=prefix, tools=tools)
        self._names: Collection[str] = functions
        self._parallel, self._ids = parallel, ids
        self._num_calls = 0
        self._unsent = ""  # what has come since the last piece, for when the parser gives up
        self._space: str | None = None  # held back in the open region; None before its first word

    @property
    def has_tool_calls(self) -> bool:
        return self._num_calls > 0

    def feed(self, text: str) -> list[Piece]:
        # One character at a time, since a failure loses the other events of the same step.
        return [piece for char in text for piece in self._step(char)]

    def finish(self) -> list[Piece]:
        return self._step("")

    def _step(self, char: str) -> list[Piece]:
        self._unsent += char
        pieces: list[Piece] = []
        if self._parser:
            try:
                events = self._parser.feed(char) if char else self._parser.finalize()[1]
                pieces = [piece for event in events for piece in self._read(event)]
            except Exception:  # A template brings its own patterns, and any of them can fail.
                self._parser = None
        if not self._parser and self._unsent:
            pieces = [Content(self._unsent)]
        if pieces:
            self._unsent = ""
        return pieces

    def _read(self, event: dict[str, Any]) -> Iterable[Piece]:
        field = event["field"]
        if event["type"] == "region_open":
            self._space = None
        elif field == "tool_calls" and event["type"] == "region_close":
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            yield from filter(None, map(self._call, calls))
        elif event["type"] == "region_chunk" and field in {"content", *_REASONING_FIELDS}:
            text = event["text"].lstrip() if self._space is None else self._space + event["text"]
            if text:
                self._space = trailing_space(text)
            if words := text.rstrip():
                yield Content(words) if field == "content" else Reasoning(words)

    def _call(self, call: dict[str, Any]) -> ToolCall | None:
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        arguments = to_json(arguments) or ""
        if function["name"] not in self._names or not arguments.startswith("{"):
            raise ValueError("not a call to a tool that was offered")
        self._num_calls += 1
        if self._num_calls > 1 and not self._parallel:
            return None
        return ToolCall(self._num_calls - 1, self._ids.next(), function["name"], arguments)
