"""Replies in OpenAI's shape, whole or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from deployments.engine.interface import FinishReason

Json = dict[str, object]

DONE = "data: [DONE]\n\n"

# ASCII only: some clients split lines at Unicode's other line breaks too.
_dump = json.JSONEncoder(separators=(",", ":")).encode


def event(data: str) -> str:
    return f"data: {data}\n\n"


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request_id: str, model_name: str, include_usage: bool) -> None:
        self._identity: Json = {
            "id": self.id_prefix + request_id,
            "created": int(time.time()),
            "model": model_name,
        }
        self._include_usage = include_usage
        # Chunks of text differ in nothing else, so the rest is serialised once.
        sample = self._chunk(self._piece("TEXT"))
        self._before_text, _, self._after_text = sample.rpartition('"TEXT"')

    @abstractmethod
    def _content(self, text: str) -> Json:
        """Return the fields of a choice that hold a whole answer."""

    @abstractmethod
    def _piece(self, text: str) -> Json:
        """Return the fields of a choice that hold a piece of an answer."""

    def whole(self, text: str, finish_reason: FinishReason, usage: Json) -> str:
        choices = [_choice(self._content(text), finish_reason)]
        fields = {"object": self.whole_object, "choices": choices, "usage": usage}
        return _dump(self._identity | fields)

    def opening_events(self) -> str:
        return ""

    def text_events(self, text: str) -> str:
        return self._before_text + _dump(text) + self._after_text if text else ""

    def closing_events(self, finish_reason: FinishReason, usage: Json) -> str:
        events = self._chunk(self._piece(""), finish_reason)
        if self._include_usage:
            events += self._event([], usage)
        return events + DONE

    def _chunk(self, fields: Json, finish_reason: FinishReason | None = None) -> str:
        return self._event([_choice(fields, finish_reason)], usage=None)

    def _event(self, choices: list[Json], usage: Json | None) -> str:
        chunk = self._identity | {"object": self.chunk_object, "choices": choices}
        if self._include_usage:
            chunk["usage"] = usage
        return event(_dump(chunk))


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _piece(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def opening_events(self) -> str:
        return self._chunk({"delta": {"role": "assistant", "content": ""}})


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _piece(self, text: str) -> Json:
        return {"text": text}


def _choice(fields: Json, finish_reason: FinishReason | None) -> Json:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}
