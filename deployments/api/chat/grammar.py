"""Writes the grammar of a reply in llguidance's Lark, and checks it before an engine sees it."""

import json
import re
import threading
from collections.abc import Collection
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from deployments.api.chat.json_schema import check_size, json_term
from deployments.api.chat.markup import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallFormat,
    Thinking,
    call_head,
)
from deployments.api.errors import ApiError
from deployments.api.workers import before_compiling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CACHED_VERDICTS = 256
_GAP = r"/[ \n]{1,2}/?"


class GrammarWriter:
    def __init__(
        self, templater: "PreTrainedTokenizerBase", vocab_size: int, stop_tokens: Collection[int]
    ) -> None:
        self._templater = templater
        self._vocab_size = vocab_size
        self._stop_tokens = sorted(stop_tokens)
        self._lock = threading.Lock()
        self._loaded: LLTokenizer | None = None
        self._problem = lru_cache(_CACHED_VERDICTS)(self._find_problem)

    def write(
        self,
        response_format: dict[str, Any] | None,
        functions: Collection[dict[str, Any]] = (),
        call_format: CallFormat = CallFormat.HERMES,
        parallel: bool = False,
        thinking: Thinking = Thinking.OFF,
    ) -> str | None:
        """Return a grammar for JSON in `response_format`, or calls to `functions`, or either."""
        answers, rules = [], []
        if constrains(response_format):
            rules.append(f"value: {_response_term(response_format or {})}")
            self._check(f"start: value\n{rules[0]}", "response_format")
            answers.append("value")
        if functions:
            rules += self._call_rules(functions, call_format, parallel)
            answers.append("calls")
        if not answers:
            return None
        lead = {Thinking.OFF: "", Thinking.OPTIONAL: "thinking? ", Thinking.OPEN: "thinking "}
        if thinking is not Thinking.OFF:
            rules += self._thinking_rules(thinking)
        grammar = "\n".join([f"start: {lead[thinking]}({' | '.join(answers)})", *rules])
        self._check(grammar, "tools" if functions else "response_format")
        return grammar

    def _call_rules(
        self, functions: Collection[dict[str, Any]], call_format: CallFormat, parallel: bool
    ) -> list[str]:
        rules = []
        for number, function in enumerate(functions):
            head = json.dumps(call_head(json.dumps(function["name"]), call_format))
            term = json_term(_arguments_schema(function), "tools", not function.get("strict"))
            rules.append(f'call_{number}: {head} arguments_{number} "}}"')
            rules.append(f"arguments_{number}: {term}")
            check_size(sum(map(len, rules)), "tools")
        any_call = " | ".join(f"call_{number}" for number in range(len(functions)))
        if call_format is CallFormat.LLAMA:  # Its template takes back only one call a turn.
            return [f"calls: {any_call}", *rules]
        call = rf'call: {self._tag(CALL_OPEN)} "\n" ({any_call}) "\n" {self._tag(CALL_CLOSE)}'
        return [r'calls: call ("\n" call)*' if parallel else "calls: call", call, *rules]

    def _thinking_rules(self, thinking: Thinking) -> list[str]:
        opening = "" if thinking is Thinking.OPEN else self._tag(THINK_OPEN)
        closing = self._tag(THINK_CLOSE)
        if closing == json.dumps(THINK_CLOSE):
            thought = f"thought[lazy]: /(?s:.*)/ {closing}"
        else:  # The parser reads text, so it would also end the block at a tag spelled out.
            spelled = THINK_CLOSE.replace("/", r"\/")
            thought = f"thought: THOUGHT {closing}\nTHOUGHT: /(?s:.*)/ & ~/(?s:.*){spelled}(?s:.*)/"
        return [f"thinking: {opening} thought {_GAP}", thought]

    def _tag(self, tag: str) -> str:
        """Name a tag's token by its id, if it is one that llguidance never matches as text."""
        token = self._templater.get_added_vocab().get(tag)
        if token is not None and self._tokenizer().is_special_token(token):
            return f"<[{token}]>"
        return json.dumps(tag)

    def _check(self, grammar: str, param: str) -> None:
        if problem := self._problem(grammar):
            raise ApiError(f"The schema cannot be enforced: {problem}", param)

    def _find_problem(self, grammar: str) -> str:
        before_compiling(partial(self._problem, grammar))
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some limits are met only here.
        # The place in the grammar, and the lines that quote it, mean nothing to the client.
        error = re.split(r"\n +\d+ \| ", matcher.get_error())[0]
        return re.sub(r"^at \d+\(\d+\): ", "", error)[:300]

    def _tokenizer(self) -> LLTokenizer:
        if self._loaded is None:
            before_compiling(self._tokenizer)
        with self._lock:  # It takes up to a second, and a simulation never needs it.
            if self._loaded is None:
                self._loaded = LLTokenizer(
                    self._templater.backend_tokenizer.to_str(),
                    n_vocab=max(self._vocab_size, len(self._templater)),
                    eos_token=self._stop_tokens or None,
                )
            return self._loaded


def constrains(response_format: dict[str, Any] | None) -> bool:
    return response_format is not None and response_format.get("type", "text") != "text"


def _response_term(response_format: dict[str, Any]) -> str:
    if response_format["type"] == "json_object":
        return json_term({"type": "object"}, "response_format")
    described = response_format.get("json_schema")
    if response_format["type"] != "json_schema" or not isinstance(described, dict):
        message = "Give the type text, json_object, or json_schema with a json_schema."
        raise ApiError(message, "response_format")
    schema = {"type": "object"} if described.get("schema") is None else described["schema"]
    return json_term(schema, "response_format", lenient=not described.get("strict"))


def _arguments_schema(function: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema["type"] != "object":
        raise ApiError(f"The parameters of {function['name']!r} must be an object.", "tools")
    # A function would choke on an argument that it does not declare.
    declared, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(declared, dict)
        and isinstance(required, list)
        and all(str(name) in declared for name in required)
        and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    ):
        schema.setdefault("additionalProperties", False)
    return schema
