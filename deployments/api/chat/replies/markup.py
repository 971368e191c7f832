"""Markup is the fixed text that a model writes around the parts of a reply.

It is a plain string, in which these private-use characters stand for what varies.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from itertools import takewhile

import regex

NAME = "\ue000"  # the function's
ID = "\ue001"  # the call's
INDEX = "\ue002"  # the call's place in its turn, or in the conversation
KEY = "\ue003"  # an argument's name
SLOTS = NAME + ID + INDEX + KEY

_TAG = rf'<\|[^<>\s{SLOTS}]+>|<[^<>\s"={SLOTS}]{{1,48}}>|\[/?[A-Z_]+\]'
_MAX_SPACE = 64  # It is scanned again with each token that comes, until the next atom does.
_GROUPS = {
    NAME: ("name", r"[A-Za-z0-9_.:/-]{1,128}"),
    ID: ("id", r"[A-Za-z0-9_.:-]{1,128}"),
    KEY: ("key", r"[^\n<>]{1,256}?"),
}
# Without markup on both sides, any text could pass for a key.
_BARE_KEY = r"[\w$@.-](?:[\w$@./ -]{0,254}[\w$@./-])?"


def atoms(markup: str, tokens: Collection[str] = ()) -> list[str]:
    """Split markup into what belongs together: `tokens`, tags, words, numbers, other characters."""
    whole = map(re.escape, sorted(tokens, key=len, reverse=True))
    return re.findall("|".join([*whole, _TAG, r"[^\W\d]+|\d+|."]), markup, re.DOTALL)


def first_atom(markup: str) -> str:
    return next(iter(atoms(markup.lstrip())), "")


def is_tag(atom: str) -> bool:
    return bool(re.fullmatch(_TAG, atom))


def from_last_tag(markup: str) -> str:
    tags = list(re.finditer(_TAG, markup))
    return markup[tags[-1].start() :] if tags else markup


def common_start(texts: Collection[str], tokens: Collection[str] = ()) -> str:
    return "".join(_shared([atoms(text, tokens) for text in texts]))


def common_end(texts: Collection[str], tokens: Collection[str] = ()) -> str:
    return "".join(_shared([atoms(text, tokens)[::-1] for text in texts])[::-1])


def _shared(lists: list[list[str]]) -> list[str]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))
    return [column[0] for column in columns]


def leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


@lru_cache(maxsize=4096)
def pattern(markup: str) -> regex.Pattern[str]:
    """Match markup up to its last atom, with any white space before each: models vary that."""
    words = [atom for atom in atoms(markup) if not atom.isspace()]
    parts = []
    for at, atom in enumerate(words):
        if atom == INDEX:
            parts.append(r"\d{1,9}")
        elif atom not in _GROUPS:
            parts.append(regex.escape(atom))
        elif atom in words[:at]:
            parts.append(f"(?P={_GROUPS[atom][0]})")
        else:
            group, chars = _GROUPS[atom]
            is_bare = atom == KEY and at in (0, len(words) - 1)
            parts.append(f"(?P<{group}>{_BARE_KEY if is_bare else chars})")
    ending = r"(?!\w)" if words and words[-1].isalnum() else ""
    return regex.compile("".join(rf"\s{{0,{_MAX_SPACE}}}+{part}" for part in parts) + ending)
