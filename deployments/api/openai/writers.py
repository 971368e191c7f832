"""A reply in OpenAI's shape, whole or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from deployments.api.chat.parser import Content, Piece, Reasoning, ReplyParser, ToolCall
from deployments.api.openai.logprobs import LogprobFormat
from deployments.api.text import Score
from deployments.protocol import FinishReason, Logprob

Json = dict[str, object]

DONE = "data: [DONE]\n\n"

# ASCII only: some clients split lines at Unicode's other line breaks too.
dump = json.JSONEncoder(separators=(",", ":")).encode


def event(data: str) -> str:
    return f"data: {data}\n\n"


class Reply:
    """What surrounds the choices."""

    def __init__(
        self, reply_id: str, model_name: str, include_usage: bool, kind: str, streamed_kind: str
    ) -> None:
        identity: Json = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self._whole = identity | {"object": kind}
        self._streamed = identity | {"object": streamed_kind}
        self._include_usage = include_usage

    @classmethod
    def for_chat(cls, request_id: str, model_name: str, include_usage: bool) -> Self:
        kind = "chat.completion"
        return cls(f"chatcmpl-{request_id}", model_name, include_usage, kind, f"{kind}.chunk")

    @classmethod
    def for_completion(cls, request_id: str, model_name: str, include_usage: bool) -> Self:
        kind = "text_completion"
        return cls(f"cmpl-{request_id}", model_name, include_usage, kind, kind)

    def whole(self, choices: list[Json], usage: Json) -> str:
        # One call for each choice, so that a thread with a large reply lets go of the GIL.
        head = dump(self._whole | {"usage": usage}).removesuffix("}")
        return f'{head},"choices":[{",".join(map(dump, choices))}]}}'

    def choice_event(self, choice: Json) -> str:
        return self._event([choice], usage=None)

    def closing_events(self, usage: Json) -> str:
        return self._event([], usage) + DONE if self._include_usage else DONE

    def _event(self, choices: list[Json], usage: Json | None) -> str:
        body = self._streamed | {"choices": choices}
        if self._include_usage:
            body["usage"] = usage
        return event(dump(body))


class Writer(ABC):
    """Writes one choice: `whole`, or `opening_events`, then `events`, then `closing_events`."""

    def __init__(self, reply: Reply, index: int, logprobs: LogprobFormat | None) -> None:
        self._reply = reply
        self._index = index
        self._logprobs = logprobs
        # Events of plain text differ in nothing else, so the rest is serialised once.
        sample = self._event(self._text_fields("TEXT"))
        self._before_text, _, self._after_text = sample.rpartition('"TEXT"')

    @abstractmethod
    def whole(
        self, prompt_logprobs: list[Logprob], text: str, scores: list[Score], reason: FinishReason
    ) -> Json: ...

    @abstractmethod
    def opening_events(self, prompt_logprobs: list[Logprob]) -> str: ...

    @abstractmethod
    def events(self, text: str, scores: Sequence[Score]) -> str: ...

    @abstractmethod
    def closing_events(self, reason: FinishReason) -> str: ...

    @abstractmethod
    def _text_fields(self, text: str) -> Json: ...

    def _text_event(self, text: str) -> str:
        return self._before_text + dump(text) + self._after_text if text else ""

    def _event(self, fields: Json, logprobs: Json | None = None, reason: str | None = None) -> str:
        return self._reply.choice_event(self._choice(fields, logprobs, reason))

    def _choice(self, fields: Json, logprobs: Json | None, reason: str | None) -> Json:
        return {"index": self._index, **fields, "logprobs": logprobs, "finish_reason": reason}


class ChatWriter(Writer):
    def __init__(
        self,
        reply: Reply,
        index: int,
        logprobs: LogprobFormat | None,
        parser: ReplyParser,
        legacy: bool,  # The request had `functions`, so its client reads `function_call`.
    ) -> None:
        super().__init__(reply, index, logprobs)
        self._parser = parser
        self._legacy = legacy

    def whole(
        self, prompt_logprobs: list[Logprob], text: str, scores: list[Score], reason: FinishReason
    ) -> Json:
        pieces = [*self._parser.feed(text), *self._parser.finish()]
        content = "".join(piece.text for piece in pieces if isinstance(piece, Content))
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if thought := "".join(piece.text for piece in pieces if isinstance(piece, Reasoning)):
            message |= _reasoning(thought)
        if calls := _join_calls(pieces):
            message["content"] = content or None
            message |= self._calls(calls)
        logprobs = self._logprobs.for_chat(scores) if self._logprobs else None
        return self._choice({"message": message}, logprobs, self._reason(reason))

    def opening_events(self, prompt_logprobs: list[Logprob]) -> str:
        return self._event({"delta": {"role": "assistant", "content": ""}})

    def events(self, text: str, scores: Sequence[Score]) -> str:
        pieces = self._parser.feed(text) if text else []
        if not (scores and self._logprobs):
            if len(pieces) == 1 and isinstance(pieces[0], Content):  # Nearly every event.
                return self._text_event(pieces[0].text)
            return "".join(map(self._piece_event, pieces))
        last = self._delta(pieces[-1]) if pieces else {}
        events = "".join(map(self._piece_event, pieces[:-1]))
        return events + self._event({"delta": last}, self._logprobs.for_chat(scores))

    def closing_events(self, reason: FinishReason) -> str:
        events = "".join(map(self._piece_event, self._parser.finish()))
        return events + self._event({"delta": {}}, reason=self._reason(reason))

    def _text_fields(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _piece_event(self, piece: Piece) -> str:
        if isinstance(piece, Content):
            return self._text_event(piece.text)
        return self._event({"delta": self._delta(piece)})

    def _delta(self, piece: Piece) -> Json:
        if isinstance(piece, Content):
            return {"content": piece.text}
        if isinstance(piece, Reasoning):
            return _reasoning(piece.text)
        if self._legacy and piece.index > 0:
            return {}
        return self._calls([{"index": piece.index} | _call(piece)])

    def _calls(self, calls: list[dict[str, Any]]) -> Json:
        return {"function_call": calls[0]["function"]} if self._legacy else {"tool_calls": calls}

    def _reason(self, reason: FinishReason) -> str:
        # A call that was cut short stays "length", so that no client runs it.
        if reason == "stop" and self._parser.has_tool_calls:
            return "function_call" if self._legacy else "tool_calls"
        return reason


def _reasoning(text: str) -> Json:
    return {"reasoning_content": text, "reasoning": text}  # Clients know one name or the other.


def _call(piece: ToolCall) -> dict[str, Any]:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": piece.id, "type": "function", "function": function}


def _join_calls(pieces: list[Piece]) -> list[dict[str, Any]]:
    calls: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        if isinstance(piece, ToolCall):
            if piece.index in calls:
                calls[piece.index]["function"]["arguments"] += piece.arguments
            else:
                calls[piece.index] = _call(piece)
    return list(calls.values())


@dataclass(frozen=True)
class Echo:
    """A prompt, as it is repeated before its answer."""

    text: str
    tokens: list[int]
    offsets: list[int]


class CompletionWriter(Writer):
    def __init__(
        self, reply: Reply, index: int, logprobs: LogprobFormat | None, echo: Echo | None
    ) -> None:
        super().__init__(reply, index, logprobs)
        self._echo = echo
        self._lead = echo.text if echo else ""

    def whole(
        self, prompt_logprobs: list[Logprob], text: str, scores: list[Score], reason: FinishReason
    ) -> Json:
        logprobs = self._format(scores, self._echoed(prompt_logprobs))
        return self._choice({"text": self._lead + text}, logprobs, reason)

    def opening_events(self, prompt_logprobs: list[Logprob]) -> str:
        if not self._echo:
            return ""
        return self._event({"text": self._lead}, self._format([], self._echoed(prompt_logprobs)))

    def events(self, text: str, scores: Sequence[Score]) -> str:
        if scores:
            return self._event({"text": text}, self._format(scores, []))
        return self._text_event(text)

    def closing_events(self, reason: FinishReason) -> str:
        return self._event({"text": ""}, reason=reason)

    def _text_fields(self, text: str) -> Json:
        return {"text": text}

    def _echoed(self, prompt_logprobs: list[Logprob]) -> list[Score]:
        if not (self._echo and self._logprobs):
            return []
        rows = zip(self._echo.tokens, [None, *prompt_logprobs], self._echo.offsets, strict=True)
        return [Score(*row) for row in rows]

    def _format(self, scores: Sequence[Score], echoed: list[Score]) -> Json | None:
        if self._logprobs is None:
            return None
        return self._logprobs.for_completion(scores, len(self._lead), echoed)
