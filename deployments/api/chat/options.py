"""The operator's choices about chats, with the files that they name read and checked."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateSyntaxError

from deployments.api.chat.replies.declared import ResponseTemplate
from deployments.config import Settings
from deployments.startup.text_files import read_text


@dataclass(frozen=True)
class ChatOptions:
    chat_template: str | None = None
    response_template: ResponseTemplate | None = None
    escapes: bool = True  # Control tokens in users' and tools' text stay text.

    @classmethod
    def read(cls, settings: Settings) -> Self:
        """Raise `ValueError` if a file is not what it should be."""
        chat, response = settings.chat_template, settings.response_template
        return cls(
            _read_chat_template(chat) if chat else None,
            _read_response_template(response) if response else None,
            escapes=not settings.special_tokens_in_messages,
        )


def _read_chat_template(path: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    source = _read(path, "chat_template")
    if not isinstance(source, str) or "{" not in source:
        raise ValueError(f"chat_template: {path} holds no Jinja template")
    try:
        render_jinja_template([], chat_template=source)  # With no conversation, it only compiles.
    except TemplateSyntaxError as error:
        raise ValueError(f"chat_template: {path}, line {error.lineno}: {error.message}") from None
    # Blank lines that an editor has left after the last tag would end every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source


def _read_response_template(path: str) -> ResponseTemplate:
    spec = _read(path, "response_template")
    try:
        return ResponseTemplate(json.loads(spec) if isinstance(spec, str) else spec)
    except json.JSONDecodeError as error:
        raise ValueError(f"response_template: {path} is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"response_template: {path}: {error}") from None


def _read(path: str, key: str) -> Any:
    """Return a file's text, or its `key` if it is JSON such as a tokenizer_config.json."""
    try:
        text = read_text(Path(path).expanduser())
    except OSError as error:
        raise ValueError(f"{key}: cannot read {path}: {error.strerror}") from None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return json.loads(text)[key]
    return text
