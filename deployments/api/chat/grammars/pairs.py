"""The grammar of a function's arguments, in a format that writes them one by one."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from deployments.api.chat.grammars.branches import Schema, branches, standalone
from deployments.api.chat.grammars.json_schema import check_size, json_term
from deployments.api.chat.grammars.keywords import adapt
from deployments.api.chat.grammars.lark import Lark, either, in_regex, literal
from deployments.api.chat.grammars.strings import string_term
from deployments.api.chat.replies.format import PairForm, Pairs
from deployments.api.chat.replies.markup import KEY
from deployments.api.errors import ApiError

_ANY_KEY = r"/[\w$@.-]+/"
# We enforce these only where llguidance can do it for us, in JSON.
_NEED_JSON = ("patternProperties", "minProperties", "maxProperties", "prefixItems", "enum", "const")
_GROWTH = 8  # How many times longer than their schemas the rules may get.


class PairGrammar:
    def __init__(self, lark: Lark, pairs: Pairs, tail: str, schema: Schema, lenient: bool) -> None:
        self._lark, self._pairs, self._tail, self._lenient = lark, pairs, tail, lenient
        self._root = adapt(schema, lenient)
        self._nested_rules: dict[str, str] = {}

    def arguments(self) -> str:
        options = []
        for kind, schema in self._branches(self._root):
            if (unmet := _json_keyword(schema)) and not self._lenient:
                problem = f"this model's format cannot hold arguments to {unmet!r}"
                raise ApiError(f"The schema cannot be enforced: {problem}.", "tools")
            if kind == "object":
                separator = self._lark.markup(self._pairs.separator)
                options.append(self._members(schema, self._pair, separator))
        return self._lark.rule(either(options))

    def _branches(self, schema: Any) -> Iterator[tuple[str, Schema]]:
        check_size(self._lark.size // _GROWTH, "tools")
        return branches(schema, self._root, self._lenient)

    def _members(self, schema: Schema, member: Callable[[str, Any], str], separator: str) -> str:
        """Properties come in order, and the optional ones may be left out."""
        lark, required = self._lark, schema.get("required", [])
        extra = schema.get("additionalProperties", "properties" not in schema)
        declared = dict(schema.get("properties", {}))
        declared |= {name: extra or True for name in required if name not in declared}
        first = rest = '""'  # what can come if no member has been written yet, and if one has
        if extra is not False:
            others = f"{_ANY_KEY} & ~{either(map(literal, declared))}" if declared else _ANY_KEY
            if more := member(lark.terminal(others), extra):
                rest = lark.rule(f"({separator} {more})*")
                first = lark.rule(f"({more} {rest})?")
        for name in reversed(
            sorted(declared, key=str.lower) if self._pairs.sorts_keys else declared
        ):
            if one := member(literal(name), declared[name]):
                is_optional = name not in required
                first = lark.rule(f"{one} {rest}" + f" | {first}" * is_optional)
                rest = lark.rule(f"({separator} {one}){'?' * is_optional} {rest}")
        return first

    def _pair(self, key: str, schema: Any) -> str:
        lark, options = self._lark, []
        for kind, branch in self._branches(schema):
            forms = [form for form in self._pairs.forms if kind in form.types]
            if kind == "string" and forms and not self._pairs.escapes:
                options += [self._text_pair(form, key, branch) for form in forms]
            else:
                form = (forms or self._pairs.forms)[-1]
                before, after = (
                    lark.markup(text, {KEY: key}) for text in (form.before, form.after)
                )
                options.append(f"{before} {self._value(kind, branch)} {after}")
        return lark.rule(either(options)) if options else ""

    def _text_pair(self, form: PairForm, key: str, schema: Schema) -> str:
        lark, allowed = self._lark, string_term(schema, self._lenient)
        following = (self._pairs.separator + form.before, self._tail)
        if not form.after.strip():
            text = lark.text_without(following, allowed)
        elif len(form.after.strip()) == 1:  # A plain quote, which code can hardly do without.
            initials = in_regex("".join(markup.lstrip()[:1] for markup in following))
            text = lark.text_without([form.after], allowed, then=rf"\s*[{initials}]")
        else:
            text = lark.text_without([form.after], allowed)
        return f"{lark.markup(form.before, {KEY: key})} {lark.past(text, form.after, {KEY: key})}"

    def _value(self, kind: str, schema: Schema) -> str:
        lark, quote = self._lark, self._pairs.quote
        if kind in ("boolean", "null"):  # Many templates spell these as Python does.
            values = [schema["const"]] if "const" in schema else schema.get("enum")
            values = values or ([True, False] if kind == "boolean" else [None])
            return either(literal(spell(value)) for value in values for spell in (json.dumps, str))
        if quote and kind == "string":
            text = lark.text_without([quote], string_term(schema, self._lenient))
            return f"{lark.markup(quote)} {lark.past(text, quote)}"
        if quote and kind == "object" and not _json_keyword(schema):
            members = self._members(schema, self._nested_member, '","')
            return f'"{{" {members} "}}"'
        if quote and kind == "array" and not _json_keyword(schema):
            return f'"[" {_list(self._nested(schema.get("items", True)), schema)} "]"'
        return lark.rule(json_term(standalone(schema, self._root), "tools", self._lenient))

    def _nested_member(self, key: str, schema: Any) -> str:
        value = self._nested(schema)
        if key.startswith('"') and re.search(r"[:,{}\[\]]", key):  # Bare, it could not be read.
            key = literal(json.dumps(json.loads(key), ensure_ascii=False))
        return value and self._lark.rule(f'{key} ":" {value}')

    def _nested(self, schema: Any) -> str:
        """Return "" if no value fits."""
        if (known := repr(schema)) not in self._nested_rules:
            options = list(self._branches(schema))
            name = self._nested_rules[known] = self._lark.declare() if options else ""
            if options:
                self._lark.define(name, either(self._value(*option) for option in options))
        return self._nested_rules[known]


def _json_keyword(schema: Schema) -> str | None:
    is_old_tuple = isinstance(schema.get("items"), list)
    return "items" if is_old_tuple else next((key for key in _NEED_JSON if key in schema), None)


def _list(item: str, schema: Schema) -> str:
    least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
    if not item or most == 0:
        return ""
    counts = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
    more = "" if most == 1 else f'("," {item}){{{counts}}}'
    return f"({item} {more}){'' if least else '?'}"
