"""Keeps the names of control tokens in a client's text from becoming those tokens.

A tokenizer looks for its added tokens first, and then normalises what lies between them. So a mark
is put inside each such name, where it prevents a match, and a first step of normalising takes the
marks out again. The model sees the very same text, in ordinary tokens.
"""

import json
import logging
import re
import secrets
import string
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

logger = logging.getLogger(__name__)


def new_mark() -> str:
    """Random, so that no client's text has it. Letters, so that a template's filters keep it."""
    return "".join(secrets.choice(string.ascii_uppercase) for _ in range(20))


class Escaper:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        """Change `tokenizer` in place. A control token is special, or the template writes it."""
        self._mark = new_mark()
        controls = [
            token
            for token in tokenizer.get_added_tokens_decoder().values()
            if len(token.content.strip()) > 1 and (token.special or token.content in template)
        ]
        names = [token.content for token in controls]
        self._any = re.compile(_any_of(names) if names else "(?!)")
        # It matches the first character of each name, also where names overlap, and is far slower.
        self._starts = re.compile(f"(?={self._any.pattern}).", re.DOTALL)
        own: Any = tokenizer.normalizer
        is_sequence = isinstance(tokenizer.normalizer, normalizers.Sequence)
        steps = list(own) if is_sequence else [own] if own else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(self._mark, ""), *steps])
        _match_before_normalising(tokenizer, [token for token in controls if token.normalized])

    def __call__(self, text: str) -> str:
        return self._starts.sub(rf"\g<0>{self._mark}", text) if self._any.search(text) else text

    def undo(self, text: str) -> str:
        return text.replace(self._mark, "")


def escape_message(message: dict[str, Any], escape: Callable[[str], str]) -> dict[str, Any]:
    """Users and tools pass on files and web pages, and a call may write one back."""
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [_escape_call(call, escape) for call in calls]}
    if message["role"] not in ("user", "tool"):
        return message
    return message | {key: escape(message[key]) for key in ("content", "name") if key in message}


def _escape_call(call: dict[str, Any], escape: Callable[[str], str]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", "{}")
    if "\\" in arguments:  # JSON can spell any character as an escape.
        with suppress(ValueError, RecursionError):
            plain = json.dumps(json.loads(arguments), ensure_ascii=False)
            arguments = plain if escape(plain) != plain else arguments
    return call | {"function": call["function"] | {"arguments": escape(arguments)}}


def _match_before_normalising(tokenizer: Tokenizer, tokens: list[AddedToken]) -> None:
    """These would be looked for only after the marks have gone."""
    for token in tokens:
        if tokenizer.normalizer.normalize_str(token.content) == token.content:
            early = AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
                special=token.special,
            )
            (tokenizer.add_special_tokens if token.special else tokenizer.add_tokens)([early])
        else:  # Matching it earlier would change how the template's own text is tokenised.
            logger.warning("%s in a message will be read as a control token", token.content)


def _any_of(names: Collection[str]) -> str:
    """Return a pattern in the shape of a trie, since a model can have thousands of names."""
    if "" in names:
        return ""
    branches = [
        re.escape(first) + _any_of([name[1:] for name in group])
        for first, group in groupby(sorted(names), key=lambda name: name[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
