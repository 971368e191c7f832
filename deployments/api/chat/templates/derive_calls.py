"""Works out the format of calls, by comparing turns that differ in one thing.

A turn with one call is `A name B`, and one with two is `A name C name B`. The end that C shares
with A begins every call, and the start that it shares with B ends every call. The rest of C
separates calls. The markup of arguments is found in the same way.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace

from deployments.api.chat.replies.format import CallFormat, PairForm, Pairs
from deployments.api.chat.replies.markup import (
    ID,
    INDEX,
    KEY,
    NAME,
    SLOTS,
    atoms,
    common_end,
    common_start,
    first_atom,
)
from deployments.api.chat.replies.values import to_json
from deployments.api.chat.schema_types import type_of
from deployments.api.chat.templates.probes import FUNCTIONS, IDS, KEYS, NUMBERS, TEXT

Write = Callable[..., str]  # from each call's arguments to the text of the calls

_INDEXES = {"0", "1", "2"}
_NUMBER = {KEYS[0]: NUMBERS[0]}
_AWKWARD = f'{TEXT} "<&\\\n{TEXT}'  # Some templates escape such a text, or wrap it otherwise.
_VALUES = [TEXT, _AWKWARD, NUMBERS[0], 0.5, True, None, [NUMBERS[0]], {KEYS[1]: NUMBERS[0]}]


def derive_calls(write_calls: Write, parallel: bool, tokens: Collection[str]) -> CallFormat | None:
    def digits(*calls: object) -> set[str]:
        return _INDEXES.intersection(atoms(write_calls(*calls), tokens))

    # A format counts its calls if a second call brings a new number.
    indexes = _INDEXES if digits(_NUMBER, _NUMBER) > digits(_NUMBER) else set()
    slots = dict.fromkeys(FUNCTIONS, NAME) | dict.fromkeys(IDS, ID) | dict.fromkeys(KEYS, KEY)

    def write(*calls: object) -> str:
        text = re.sub("|".join(slots), lambda found: slots[found[0]], write_calls(*calls))
        return "".join(INDEX if atom in indexes else atom for atom in atoms(text, tokens))

    one = write(_NUMBER)
    pairs = None
    if whole := re.search(rf'\{{\s*"{KEY}"\s*:\s*{NUMBERS[0]}\s*\}}', one):
        head, tail = one[: whole.start()], one[whole.end() :]
    elif found := _derive_pairs(write, tokens):
        head, pairs, tail = found
        pairs = replace(pairs, sorts_keys=_sorts_keys(write_calls))
    else:
        return None
    if NAME not in head:
        return None
    calls = CallFormat((head,), (tail,), pairs, parallel=False)
    if parallel:
        calls = _split_calls(calls, one, write(_NUMBER, _NUMBER), tokens)
    # A tag can begin a call in the midst of content. A brace or a word cannot.
    first = first_atom(calls.openings[0] + calls.heads[0])
    is_marked = first not in "{[" + SLOTS and not first.isalnum()
    return replace(calls, after_content=calls.openings[0] if is_marked else None)


def _split_calls(single: CallFormat, one: str, two: str, tokens: Collection[str]) -> CallFormat:
    """Tell the markup of each call from the markup around them all."""
    head, tail = single.heads[0], single.tails[0]
    before = re.split(f"[{NAME}{ID}]", head)[0]
    behind = re.split(f"[{NAME}{ID}]", tail)[-1]
    core = one[len(before) : len(one) - len(behind)]
    between = two.removeprefix(before + core).removesuffix(core + behind)
    if two != before + core + between + core + behind:
        return single
    opening, separator, closing = _outer_parts(before, between, behind, tokens)
    head, tail = head.removeprefix(opening), tail.removesuffix(closing)
    return CallFormat((head,), (tail,), single.pairs, (opening,), None, separator, closing)


def _outer_parts(
    before: str, between: str, behind: str, tokens: Collection[str]
) -> tuple[str, ...]:
    """Take away what begins and what ends each item of a list, and return what is left."""
    begins = common_end([before, between], tokens)
    ends = common_start([behind, between := between.removesuffix(begins)], tokens)
    return before.removesuffix(begins), between.removeprefix(ends), behind.removeprefix(ends)


def _derive_pairs(write: Write, tokens: Collection[str]) -> tuple[str, Pairs, str] | None:
    """Return the markup before the arguments, their format, and the markup after them."""
    two = write(dict(zip(KEYS, NUMBERS, strict=True)))
    parts = re.fullmatch(
        f"(.*?){KEY}.*?{NUMBERS[0]}(.*?){KEY}[^{KEY}]*?{NUMBERS[1]}(.*)", two, re.S
    )
    if not parts:
        return None
    head, separator, tail = _outer_parts(parts[1], parts[2], parts[3], tokens)
    types: dict[tuple[str, str], set[str]] = {}
    awkward = write({KEYS[0]: _AWKWARD})
    escapes = json.dumps(_AWKWARD) in awkward or repr(_AWKWARD) in awkward
    for value in _VALUES:
        text = write({KEYS[0]: value})
        pair = text[len(head) : len(text) - len(tail)]
        if text == head + pair + tail and (around := _around(value, pair, escapes)):
            types.setdefault(around, set()).add(type_of(value))
    forms = tuple(PairForm(*around, frozenset(each)) for around, each in types.items())
    if not forms:
        return None
    quote = re.search(rf"\[(.+){TEXT}\1\]", write({KEYS[0]: [TEXT]}))
    own_quote = quote[1] if quote and quote[1] not in "\"'" else ""
    return head, Pairs(forms, separator, own_quote, escapes=escapes), tail


def _around(value: object, pair: str, escapes: bool) -> tuple[str, str] | None:
    """Return the markup before and after a value."""
    key_end = pair.find(KEY) + 1
    if not key_end:
        return None
    if isinstance(value, str) and not escapes:
        start = pair.find(value, key_end)
        return (pair[:start], pair[start + len(value) :]) if start >= 0 else None
    wanted = json.loads(json.dumps(value).replace(KEYS[1], KEY))
    # The last place, since markup such as `string="false"` or `type="null"` comes first.
    for start in reversed(range(key_end, len(pair))):
        for end in range(start + 1, min(len(pair), start + 40) + 1):
            text = pair[start:end].replace(f"{{{KEY}:", f'{{"{KEY}":')
            if text == text.strip() and (found := to_json(text)) and json.loads(found) == wanted:
                return pair[:start], pair[end:]
    return None


def _sorts_keys(write_calls: Write) -> bool:
    text = write_calls(dict.fromkeys(reversed(KEYS), 0))
    return text.find(KEYS[0]) < text.find(KEYS[1])
