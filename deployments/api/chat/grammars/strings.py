"""From the schema of a string to a terminal, for formats that write strings without escapes."""

import re
from functools import lru_cache

from llguidance import LLMatcher

from deployments.api.chat.grammars.branches import Schema
from deployments.api.chat.grammars.lark import ANY_TEXT, either, literal
from deployments.api.errors import ApiError

_DATE = (
    r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    r"|(?:0[13578]|1[02])-31)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:Z|[+-]{_CLOCK})"
_LABEL = r"[A-Za-z\d](?:[A-Za-z\d-]{0,61}[A-Za-z\d])?"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(?:\d+W|\d+D|(?:\d+D)?T(?:\d+H(?:\d+M)?|\d+M(?:\d+S)?|\d+S))",
    "email": rf"[\w+-]+(?:\.[\w+-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "ipv6": r"[A-Fa-f\d]{1,4}(?::[A-Fa-f\d]{1,4}){7}",
    "uri": r"[A-Za-z][A-Za-z\d+.-]*:(?:[\w.~:/?#@!$&'()*+,;=-]|%[A-Fa-f\d]{2})*",
    "uuid": r"[A-Fa-f\d]{8}(?:-[A-Fa-f\d]{4}){3}-[A-Fa-f\d]{12}",
}
# JSON schemas mean ASCII by these, and a slash or a line break would end a Lark expression.
_IN_LARK = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n", "\r": r"\r"}


def string_term(schema: Schema, lenient: bool) -> str:
    """The schema has compiled as JSON already, so its keywords are well formed."""
    terms = []
    if listed := [schema["const"]] if "const" in schema else schema.get("enum"):
        terms.append(either(map(literal, listed)))
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        terms.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    known = _FORMATS.get(schema.get("format", ""))
    patterns = {"pattern": schema.get("pattern"), "format": known and f"^(?:{known})$"}
    for keyword, pattern in patterns.items():
        if pattern and (term := _pattern_term(pattern)):
            terms.append(term)
        elif schema.get(keyword) and not lenient:
            problem = f"this model's format cannot hold a string to the {keyword}"
            raise ApiError(
                f"The schema cannot be enforced: {problem} {schema[keyword]!r:.100}.", "tools"
            )
    return " & ".join(terms) or ANY_TEXT


@lru_cache(maxsize=256)
def _pattern_term(pattern: str) -> str | None:
    parts = re.findall(r"\\.|.", pattern, re.DOTALL)
    before = "" if parts[0] == "^" else "(?s:.*)"
    behind = "" if parts[-1] == "$" else "(?s:.*)"
    parts = parts[not before : len(parts) - (not behind)]
    if any(part in ("\\", "\\\n", "\\\r") for part in parts):
        return None
    term = f"/{before}(?:{''.join(_IN_LARK.get(part, part) for part in parts)}){behind}/"
    return None if LLMatcher.validate_grammar(f"start: {term}") else term
