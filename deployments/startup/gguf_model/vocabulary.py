"""From a GGUF file's vocabulary to a tokenizer that gives the tokens that llama.cpp gives."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.models import BPE

from deployments.models.config import UnsupportedModelError
from deployments.startup.gguf_model.header import Header, damaged
from deployments.startup.gguf_model.splitting import SPLITTINGS, Splitting

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "\u2581"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file has room for one EOS token, where a model may have several. The rest are known by name.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<｜end▁of▁sentence｜>",
)


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._splitting = _read_splitting(header)  # None for SentencePiece
        listed = header.get_list(_PREFIX + "tokens", str)
        self.tokens = [text or f"[EMPTY_{token}]" for token, text in enumerate(listed)]
        self._ids = {text: token for token, text in enumerate(self.tokens)}
        if len(self._ids) < len(self.tokens):
            raise damaged(header.path, "its vocabulary has a token twice")
        self.bos = self._role("bos", None if self._splitting else 1)
        self.eos = self._role("eos", None if self._splitting else 2)
        self._types = self._for_each_token("token_type", int, TokenType.NORMAL)
        ends = [self.eos, self._role("eot"), self._role("eom"), *map(self._ids.get, _ENDS)]
        for token in self.bos, *ends:  # Some converters left these as ordinary words.
            if token is not None and re.fullmatch("<.+>", self.tokens[token]):
                self._types[token] = TokenType.CONTROL
        if self._is_special(token := self._ids.get("</s>")):  # To Qwen it is just HTML.
            ends.append(token)
        if "<|return|>" in self._ids:  # In gpt-oss, <|end|> closes only one message of an answer.
            ends = [token for token in ends if token != self._ids.get("<|end|>")]
        self.stop_tokens = sorted({token for token in ends if token is not None})
        by_default = self._splitting.adds_bos if self._splitting else True
        self._adds_bos = header.get(_PREFIX + "add_bos_token", bool, by_default)

    def tokenizer(self) -> Tokenizer:
        tokenizer = self._byte_level(self._splitting) if self._splitting else self._sentencepiece()
        tokenizer.add_tokens(
            [
                AddedToken(text, normalized=False, special=kind in _SPECIAL)
                for text, kind in zip(self.tokens, self._types, strict=True)
                if kind in _SPECIAL or kind == TokenType.USER_DEFINED
            ]
        )
        adds_eos = self._header.get(_PREFIX + "add_eos_token", bool, False)
        before = [self.bos] if self._adds_bos and self.bos is not None else []
        after = [self.eos] if adds_eos and self.eos is not None else []
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["BOS"] * len(before) + ["$A"] + ["EOS"] * len(after),
            special_tokens=[
                {"id": name, "ids": ids, "tokens": [self.tokens[token] for token in ids]}
                for name, ids in (("BOS", before), ("EOS", after))
            ],
        )
        return tokenizer

    def tokenizer_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        roles = {"bos": self.bos, "eos": self.eos}
        roles |= {"unk": self._role("unknown"), "pad": self._role("padding")}
        for role, token in roles.items():
            # transformers makes any token named here special, and invents one for a missing key.
            config[f"{role}_token"] = None
            if token is not None and self._is_special(token):
                config[f"{role}_token"] = self.tokens[token]
        header = self._header
        names = header.get_list(f"{_TEMPLATE}s", str) if f"{_TEMPLATE}s" in header else []
        keys = {"default": _TEMPLATE} | {name: f"{_TEMPLATE}.{name}" for name in sorted(names)}
        templates = [
            {"name": name, "template": self._with_bos(header.get(key, str))}
            for name, key in keys.items()
            if key in header
        ]
        if templates:
            config["chat_template"] = templates if names else templates[0]["template"]
        return config

    def _with_bos(self, template: str) -> str:
        """llama.cpp adds BOS to a chat itself, so some files' templates have had it taken out."""
        if not self._adds_bos or self.bos is None:
            return template
        writes_bos = "bos_token" in template or self.tokens[self.bos] in template
        return template if writes_bos else "{{ bos_token }}" + template

    def _byte_level(self, splitting: Splitting) -> Tokenizer:
        merges = self._listed_merges()
        tokenizer = Tokenizer(BPE(self._ids, merges, ignore_merges=splitting.ignore_merges))
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        pairs = (
            merge.partition(" ")[::2] for merge in self._header.get_list(_PREFIX + "merges", str)
        )
        ids = self._ids
        return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best-scored token, which is BPE."""
        ids, scores = self._ids, self._for_each_token("scores", float, 0.0)
        merges = [
            (text[:cut], text[cut:])
            for text, kind in zip(self.tokens, self._types, strict=True)
            if kind not in (*_SPECIAL, TokenType.BYTE)
            for cut in range(1, min(len(text), 256))
            if text[:cut] in ids and text[cut:] in ids
        ]
        # Runs of spaces share one score, and the leftmost pair wins. So the longest run grows.
        merges.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0])))
        return merges

    def _sentencepiece(self) -> Tokenizer:
        is_gemma4 = self._header.get(_PREFIX + "model", str) == "gemma4"  # Its scores mean nothing.
        ids, merges = self._ids, self._listed_merges() if is_gemma4 else self._scored_merges()
        unknown = self._role("unknown", 0)
        name = None if unknown is None else self.tokens[unknown]
        tokenizer = Tokenizer(BPE(ids, merges, unk_token=name, byte_fallback=True))
        encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._header.get(_PREFIX + "add_space_prefix", bool, not is_gemma4):
            encoding.insert(0, normalizers.Prepend(_SPACE))
            decoding.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer = normalizers.Sequence(encoding)
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer

    def _role(self, role: str, default: int | None = None) -> int | None:
        key = f"{_PREFIX}{role}_token_id"
        token = self._header.get(key, int) if key in self._header else default
        # Some files say "none" with a number that no token has.
        return token if token is not None and 0 <= token < len(self.tokens) else None

    def _is_special(self, token: int | None) -> bool:
        return token is not None and self._types[token] in _SPECIAL

    def _for_each_token(self, key: str, kind: Any, default: float) -> list[Any]:
        if _PREFIX + key not in self._header:
            return [default] * len(self.tokens)
        values = self._header.get_list(_PREFIX + key, kind)
        if len(values) < len(self.tokens):
            raise damaged(self._header.path, f"{_PREFIX}{key} is shorter than its vocabulary")
        return values[: len(self.tokens)]


def _read_splitting(header: Header) -> Splitting | None:
    kind = header.get(_PREFIX + "model", str)
    if kind in ("llama", "gemma4"):
        return None
    if kind != "gpt2":
        raise UnsupportedModelError(
            f"{header.path} has the tokenizer {kind[:100]!r}, and only gpt2 (BPE), llama "
            "(SentencePiece) and gemma4 are implemented"
        )
    name = header.get(_PREFIX + "pre", str, "") or "default"
    if name not in SPLITTINGS:
        raise UnsupportedModelError(
            f"{header.path} has the pre-tokenizer {name[:100]!r}, and only these are implemented: "
            + ", ".join(sorted(SPLITTINGS))
        )
    return SPLITTINGS[name]
