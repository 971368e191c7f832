"""What surrounds the choices of a reply, whole or as server-sent events."""

import json
import time
from typing import Self

Json = dict[str, object]

DONE = "data: [DONE]\n\n"

# ASCII only: some clients split lines at Unicode's other line breaks too.
dump = json.JSONEncoder(separators=(",", ":")).encode


def event(data: str) -> str:
    return f"data: {data}\n\n"


class Reply:
    def __init__(
        self, reply_id: str, model_name: str, include_usage: bool, kind: str, chunk_kind: str
    ) -> None:
        identity: Json = {"id": reply_id, "created": int(time.time()), "model": model_name}
        self._whole = identity | {"object": kind}
        self._chunk = identity | {"object": chunk_kind}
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

    def chunk(self, choice: Json) -> str:
        return self._event([choice], usage=None)

    def closing_events(self, usage: Json) -> str:
        return self._event([], usage) + DONE if self._include_usage else DONE

    def _event(self, choices: list[Json], usage: Json | None) -> str:
        chunk = self._chunk | {"choices": choices}
        if self._include_usage:
            chunk["usage"] = usage
        return event(dump(chunk))
