"""Splits a reply, as it streams, into thinking, content and tool calls."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass

from deployments.api.chat.markup import (
    CALL_CLOSE,
    CALL_OPEN,
    PYTHON_TAG,
    THINK_CLOSE,
    THINK_OPEN,
    CallFormat,
    Thinking,
    call_head,
)


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int
    id: str | None  # on a call's first piece only, like the name
    name: str | None
    arguments: str  # a fragment of JSON


Piece = Content | Reasoning | ToolCall

_NOT_SPACE = re.compile(r"\S")


class ReplyParser:
    """Gives the same parts however the text is split.

    The reading is written as generators that `yield` when they need more text, so none of them
    decides anything from where a piece happens to end.
    """

    def __init__(
        self,
        tool_names: Collection[str] = (),
        call_format: CallFormat = CallFormat.HERMES,
        thinking: Thinking = Thinking.OFF,
        forced: bool = False,  # a grammar makes the answer nothing but calls
        parallel: bool = True,
    ) -> None:
        self._tool_names = tool_names
        self._call_format = call_format
        self._forced = forced
        self._parallel = parallel
        self._num_calls = 0
        self._text = ""  # received, and not yet given out
        self._ended = False
        self._ready: list[Piece] = []
        self._passing = not tool_names and thinking is Thinking.OFF
        self._reader = self._read(thinking)

    @property
    def has_tool_calls(self) -> bool:
        return self._num_calls > 0

    def feed(self, text: str) -> list[Piece]:
        if self._passing:
            return [Content(text)] if text else []
        self._text += text
        next(self._reader, None)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Piece]:
        """Return what was held back in case it became markup."""
        self._ended = True
        return self.feed("")

    def _read(self, thinking: Thinking) -> Generator[None]:
        if thinking is not Thinking.OFF:
            yield from self._read_thinking(thinking)
        if self._forced:
            while (yield from self._stream_forced_call()):
                pass
        elif self._tool_names:
            if self._call_format is CallFormat.LLAMA:
                while (yield from self._read_bare_call()):
                    pass
            while (yield from self._give_until(CALL_OPEN, Content)):
                yield from self._read_tagged_call()
        self._give(len(self._text), Content)
        self._passing = True

    def _read_thinking(self, thinking: Thinking) -> Generator[None]:
        opened = yield from self._past(THINK_OPEN, 0)
        if not opened and thinking is not Thinking.OPEN:
            return
        self._drop((yield from self._past_space(opened)))
        if (yield from self._give_until(THINK_CLOSE, Reasoning)):
            closed = yield from self._past(THINK_CLOSE, 0)
            self._drop((yield from self._past_space(closed)))
        else:
            self._text = ""  # Only white space is left.

    def _read_tagged_call(self) -> Generator[None]:
        start = yield from self._past(CALL_OPEN, 0)
        end = yield from self._past_object(start)
        if end:
            closed = yield from self._past(CALL_CLOSE, end)
            rest = yield from self._past_space(closed or end)
            # A model may stop without closing the tag.
            if (closed or rest == len(self._text)) and self._accept(self._text[start:end]):
                self._drop(rest)
                return
        self._give(start, Content)

    def _read_bare_call(self) -> Generator[None, None, bool]:
        start = yield from self._past(PYTHON_TAG, 0)
        end = yield from self._past_object(start)
        if not end or not self._accept(self._text[start:end]):
            return False
        separated = yield from self._past(";", end)
        self._drop((yield from self._past_space(separated or end)))
        return True

    def _stream_forced_call(self) -> Generator[None, None, bool]:
        """Give out arguments as they come: the grammar vouches for how they will end."""
        start = yield from self._past(CALL_OPEN, 0)
        for name in self._tool_names:
            head = call_head(json.dumps(name), self._call_format)
            if arguments := (yield from self._past(head, start)):
                break
        else:
            return False
        self._drop(arguments)
        self._begin_call(name, "")
        scanner = _ObjectScanner()
        while True:
            length = scanner.scan(self._text)
            self._give(length, lambda text: ToolCall(self._num_calls - 1, None, None, text))
            if scanner.stopped or self._ended:
                break
            yield
        self._drop((yield from self._past("}", 0)))
        if closed := (yield from self._past(CALL_CLOSE, 0)):
            self._drop((yield from self._past_space(closed)))
        elif CALL_CLOSE.startswith(self._text.strip()):
            self._text = ""  # The reply was cut short inside the closing tag.
        return True

    def _accept(self, text: str) -> bool:
        """Give out `text` as a call, if it is a whole one to a tool that was offered."""
        try:
            call = json.loads(text)
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return False
        if not (isinstance(name, str) and name in self._tool_names and isinstance(arguments, dict)):
            return False
        if self._parallel or not self._num_calls:
            self._begin_call(name, encoded.decode())
        return True

    def _begin_call(self, name: str, arguments: str) -> None:
        call_id = f"call_{secrets.token_hex(12)}"
        self._ready.append(ToolCall(self._num_calls, call_id, name, arguments))
        self._num_calls += 1

    def _give_until(self, tag: str, kind: Callable[[str], Piece]) -> Generator[None, None, bool]:
        """Give out text up to the white space before `tag`. Return whether the tag came."""
        while (at := self._text.find(tag)) < 0:
            at = self._text.rfind(tag[0])
            if at < 0 or self._ended or not tag.startswith(self._text[at:]):
                at = len(self._text)
            self._give(len(self._text[:at].rstrip()), kind)
            if self._ended:
                return False
            yield
        self._give(len(self._text[:at].rstrip()), kind)
        return True

    def _past_space(self, at: int) -> Generator[None, None, int]:
        while not (found := _NOT_SPACE.search(self._text, at)):
            at = len(self._text)
            if self._ended:
                return at
            yield
        return found.start()

    def _past(self, literal: str, at: int) -> Generator[None, None, int]:
        """Return where `literal` ends if it comes next, after any white space, or else 0."""
        at = yield from self._past_space(at)
        while not self._text.startswith(literal, at):
            if self._ended or not literal.startswith(self._text[at:]):
                return 0
            yield
        return at + len(literal)

    def _past_object(self, at: int) -> Generator[None, None, int]:
        """Return where a JSON object ends if one comes next, or else 0."""
        if not (opened := (yield from self._past("{", at))):
            return 0
        scanner, at = _ObjectScanner(), opened - 1
        while True:
            at += scanner.scan(self._text[at:])
            if scanner.stopped or self._ended:
                return 0 if scanner.depth else at
            yield

    def _give(self, length: int, kind: Callable[[str], Piece]) -> None:
        if length:
            self._ready.append(kind(self._text[:length]))
            self._drop(length)

    def _drop(self, length: int) -> None:
        self._text = self._text[length:]


class _ObjectScanner:
    """Finds the brace that closes a JSON object, looking at each character once."""

    def __init__(self) -> None:
        self.depth = 0
        self.stopped = False
        self._in_string = False
        self._escaped = False

    def scan(self, text: str) -> int:
        """Return how much of `text` belongs to the object."""
        for at, char in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = char == "\\" and not self._escaped
            elif char == '"':
                self._in_string = True
            elif char == "<":  # A tag, so the object was never closed.
                self.stopped = True
                return at
            elif char in "{}":
                self.depth += 1 if char == "{" else -1
                if not self.depth:
                    self.stopped = True
                    return at + 1
        return len(text)
