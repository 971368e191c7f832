"""Reads one value and emits it as JSON. JSON comes out byte for byte as it went in.

Templates also write values as Python does, or with bare keys and a quote of their own.
"""

import json
import re

import regex

from deployments.api.chat.replies.cursor import Cursor, Emit, Reading

_MAX_DEPTH = 64
_SPACE = re.compile(r"[ \t\r\n]*")
_WORD = regex.compile(r"[\w.+-]{1,512}")
_BARE_KEY = regex.compile(r"[^:,{}\[\]\n]{1,256}")
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_STRING_STOPS = {quote: re.compile(rf"[{quote}\\]") for quote in "\"'"}
# A surrogate has to be one of a pair, since UTF-8 cannot carry it alone.
_ESCAPE = regex.compile(
    r"\\(?:[^ux]|x\p{AHex}{2}|u(?:[0-9a-ceA-CEfF]\p{AHex}|[dD][0-7])\p{AHex}{2}"
    r"|u[dD][89abAB]\p{AHex}{2}\\u[dD][c-fC-F]\p{AHex}{2})"
)


def escaped(text: str) -> str:
    """Return text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def to_json(text: str, quote: str = "") -> str | None:
    """Return the JSON of a text that is one value and nothing else."""
    cursor, parts = Cursor(text.strip(), ended=True), list[str]()
    try:
        next(read_value(cursor, parts.append, quote))
    except StopIteration as stop:  # The text is whole, so the reader never waits.
        if stop.value and cursor.at == len(cursor.text):
            return "".join(parts)
    return None


def read_value(cursor: Cursor, emit: Emit, quote: str = "", depth: int = 0) -> Reading[bool]:
    """Return whether the value was whole and valid. What was emitted is always a start of JSON."""
    if quote and (yield from cursor.skip_exactly(quote)):
        emit('"')
        closed, space = yield from cursor.emit_until(
            [quote], lambda: cursor.skip_exactly(quote), lambda text: emit(escaped(text))
        )
        emit(escaped(space) + '"' * closed)
        return closed
    first = yield from cursor.peek()
    if first in _STRING_STOPS:
        return (yield from _read_string(cursor, emit, first))
    if first in ("{", "["):
        return depth < _MAX_DEPTH and (yield from _read_container(cursor, emit, quote, depth))
    word = found[0] if (found := (yield from cursor.match(_WORD))) else ""
    emit(value := word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word.lower(), ""))
    return bool(value)


def _read_container(cursor: Cursor, emit: Emit, quote: str, depth: int) -> Reading[bool]:
    opener = cursor.text[cursor.at]
    closer = "}" if opener == "{" else "]"
    yield from _pass_on(cursor, emit, opener)
    if (yield from _pass_on(cursor, emit, closer)):
        return True
    return (yield from read_members(cursor, emit, closer, quote, depth))


def read_members(
    cursor: Cursor, emit: Emit, closer: str, quote: str = "", depth: int = 0
) -> Reading[bool]:
    """Read the rest of an object or a list, from the start of one of its members."""
    while True:
        yield from _pass_on(cursor, emit, "")
        if closer == "}" and not (yield from _read_key(cursor, emit, quote)):
            return False
        if not (yield from read_value(cursor, emit, quote, depth + 1)):
            return False
        if not (yield from _pass_on(cursor, emit, ",")):
            return (yield from _pass_on(cursor, emit, closer))


def _read_key(cursor: Cursor, emit: Emit, quote: str) -> Reading[bool]:
    if (yield from cursor.peek()) in ('"', "'") or (
        quote and (yield from cursor.look_ahead(cursor.skip_exactly(quote)))
    ):
        if not (yield from read_value(cursor, emit, quote)):
            return False
    elif quote and (key := (yield from cursor.match(_BARE_KEY))):
        emit(f'"{escaped(key[0].rstrip())}"')
    else:
        return False
    return (yield from _pass_on(cursor, emit, ":")) and (yield from _pass_on(cursor, emit, ""))


def _pass_on(cursor: Cursor, emit: Emit, sign: str) -> Reading[bool]:
    """Emit white space, and then `sign` if it follows."""
    yield from cursor.emit_run(_SPACE, emit)
    found = yield from cursor.skip_exactly(sign)
    emit(sign if found else "")
    return found


def _read_string(cursor: Cursor, emit: Emit, quote: str) -> Reading[bool]:
    cursor.at += 1
    emit('"')
    while following := (yield from cursor.peek()):
        if following == quote:
            cursor.at += 1
            emit('"')
            return True
        if following != "\\":
            emit(escaped(cursor.take_until(_STRING_STOPS[quote])))
        elif escape := (yield from cursor.match(_ESCAPE)):
            emit(_json_escape(escape[0]))
        else:
            break
    return False


def _json_escape(escape: str) -> str:
    if escape[1] in '"\\/bfnrtu':
        return escape
    if escape[1] == "x":
        return f"\\u00{escape[2:]}"
    return "'" if escape[1] == "'" else escaped(escape)  # As in Python, `\d` keeps its backslash.
