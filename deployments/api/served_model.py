"""What the API knows of a model: its name, its limits, and how text becomes tokens."""

import json
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from cache.hashing import BlockHash, BlockHasher
from cache.shares import NO_TEAM, Team
from deployments.api import windows
from deployments.api.answers import RememberedAnswers
from deployments.api.chat.escaping import Escaper
from deployments.api.chat.options import ChatOptions
from deployments.api.chat.planner import ChatPlanner
from deployments.api.chat.templates.history import OWN_MARKUP
from deployments.api.errors import ApiError
from deployments.api.generation import MAX_SALT_LENGTH, SamplingDefaults
from deployments.api.text import Spellings
from deployments.api.token_cache import MAX_BYTES, TokenCache
from deployments.config import Settings
from deployments.models.config import read_config, read_text_config
from deployments.protocol import Adapter
from deployments.startup.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# `/tokenize` tells clients whether a text fits, so it takes this many even beyond the context.
MAX_TOKENS = 2**18
_MAX_CHARS_PER_TOKEN = 8  # Prose has about four. A text that has more than this is refused unread.


@dataclass
class ServedModel:
    name: str
    max_context: int  # The ingress corrects it when it first hears from a replica.
    hasher: BlockHasher
    vocab_size: int
    stop_tokens: frozenset[int]
    special_tokens: frozenset[int]
    tokenizer: Tokenizer
    templater: "PreTrainedTokenizerBase"
    planner: ChatPlanner
    spellings: Spellings
    answers: RememberedAnswers
    token_cache: TokenCache
    escape: Callable[[str], str]  # keeps untrusted text from becoming control tokens
    unescape: Callable[[str], str]
    sampling_defaults: dict[str, Any]
    aliases: tuple[str, ...] = ()  # other names that clients may use; `*` is any
    sorts_tools: bool = False
    prefills_ahead: bool = True
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by name
    # These two are set only on the copy that one request gets.
    adapter: Adapter | None = None
    team: Team = NO_TEAM

    @classmethod
    def for_settings(cls, settings: Settings, model_dir: Path) -> "ServedModel":
        """Its `max_context` is still to be set."""
        options = ChatOptions.read(settings)
        name, runs_code = settings.public_name, settings.runs_model_code
        model = cls.load(
            model_dir, name, 0, settings.hasher, options, runs_code, settings.token_cache
        )
        return replace(
            model,
            aliases=tuple(settings.model_aliases),
            sorts_tools=settings.sort_tools,
            prefills_ahead=settings.prefill_ahead,
        )

    @classmethod
    def load(
        cls,
        model_dir: Path,
        name: str,
        max_context: int,
        hasher: BlockHasher,
        options: ChatOptions | None = None,
        runs_code: bool = False,
        cache_bytes: int = MAX_BYTES,
    ) -> "ServedModel":
        """Read a model's folder, or raise `ValueError`. Code in it runs only with `runs_code`."""
        options = options or ChatOptions()
        templater = load_tokenizer(model_dir, runs_code)
        templater.chat_template = options.chat_template or templater.chat_template
        tokenizer: Tokenizer = templater.backend_tokenizer
        config = read_text_config(model_dir)
        vocab_size = config.get("vocab_size")
        if not isinstance(vocab_size, int):
            raise ValueError(f"{model_dir / 'config.json'} is missing or gives no vocab_size")
        generation_config = read_config(model_dir / "generation_config.json", optional=True)
        stop_tokens = {
            *_listed(templater.eos_token_id),
            *_listed(config.get("eos_token_id")),
            *_listed(generation_config.get("eos_token_id")),
        }
        try:
            defaults = SamplingDefaults.parse(generation_config)
        except ApiError as error:
            raise ValueError(f"{model_dir / 'generation_config.json'}: {error}") from None
        template = f"{templater.chat_template} {OWN_MARKUP}"
        escaper = Escaper(tokenizer, template) if options.escapes else None
        added = tokenizer.get_added_tokens_decoder()
        special = frozenset(token for token in added if added[token].special)
        spellings = Spellings(tokenizer)
        markup = {t.content for n, t in added.items() if n in stop_tokens or t.content in template}
        return cls(
            name=name,
            max_context=max_context,
            hasher=hasher,
            vocab_size=vocab_size,
            stop_tokens=frozenset(stop_tokens),
            special_tokens=special,
            tokenizer=tokenizer,
            templater=templater,
            planner=ChatPlanner(templater, vocab_size, stop_tokens, options.response_template),
            spellings=spellings,
            answers=RememberedAnswers(spellings, added, special),
            token_cache=TokenCache(tokenizer, markup, cache_bytes),
            escape=escaper or str,
            unescape=escaper.undo if escaper else str,
            sampling_defaults=defaults.plain(),
        )

    @property
    def names(self) -> dict[str, str]:
        return name_table(self.name, self.aliases, self.adapters)

    def seen_as(self, name: str, team: Team) -> "ServedModel":
        if name == self.name and not team:
            return self
        return replace(self, name=name, adapter=self.adapters.get(name), team=team)

    def scope(self, salt: str) -> str:
        """Return the salt that keeps a request's KV, tokens and drafts from all others'."""
        if not (self.team or self.adapter):
            return salt
        scope = json.dumps([self.team.name, self.adapter and self.adapter.digest, salt])
        return scope.ljust(MAX_SALT_LENGTH + 1)  # too long for a client to send as its own

    @property
    def max_tokenized(self) -> int:
        return max(MAX_TOKENS, self.max_context)

    def encode(self, text: str, add_special_tokens: bool, room: int = 0) -> list[int] | None:
        """Tokenise a text, or return None if it is certainly longer than `room` or the context."""
        if len(text) > _MAX_CHARS_PER_TOKEN * self.max_tokenized:
            return None
        return windows.encode(self.tokenizer, text, add_special_tokens, room or self.max_context)

    def encode_prompt(
        self, text: str, salt: str, add_special_tokens: bool = False
    ) -> "array[int] | None":
        """As `encode` does, for a text that may be sent again with more at its end."""
        if len(text) > _MAX_CHARS_PER_TOKEN * self.max_tokenized:
            return None
        tokens = self.token_cache.encode(text, salt, self.max_context)
        if tokens is None or not add_special_tokens:
            return tokens
        before, after = windows.special_tokens(self.tokenizer)
        return array("I", before) + tokens + array("I", after)

    def hash_prompt(self, tokens: "array[int]", salt: str) -> list[BlockHash]:
        return self.token_cache.hash(self.hasher, tokens, salt)


def name_table(name: str, aliases: Iterable[str], adapters: Iterable[str]) -> dict[str, str]:
    """Return what each of the names that clients may use means: the model, or an adapter."""
    return dict.fromkeys((name, *aliases), name) | {adapter: adapter for adapter in adapters}


def _listed(tokens: Any) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())
