"""How text is split into words before BPE. A GGUF file gives only the name of its rule."""

from dataclasses import dataclass

_CONTRACTION = "'(?:s|t|re|ve|m|ll|d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes one space or sign before it.
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_LINES = r"\s*[\r\n]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _like_gpt4(number: str, letters: str = r"\p{L}") -> str:
    word, signs = rf"{_LEAD}[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return _either(f"(?i:{_CONTRACTION})", word, number, signs, _LINES, _SPACES)


def _by_case(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return _either(*words, number, _SIGNS + r"[\r\n/]*", _LINES, _SPACES)


_GPT2 = _either(_CONTRACTION, r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES)


@dataclass(frozen=True, slots=True)
class Splitting:
    patterns: tuple[str, ...]  # Each splits the pieces that the one before has left.
    ignore_merges: bool = False  # A word that is in the vocabulary is one token.
    adds_bos: bool = False  # unless the file says otherwise


_NAMES = {
    Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")): "default",
    Splitting((_GPT2,)): "gpt-2 phi-2 mpt olmo trillion mellum",
    Splitting((_DIGIT, _GPT2)): "smollm starcoder refact command-r minerva-7b",
    Splitting((_like_gpt4(_THREE_DIGITS),), True, True): "llama-bpe llama3 llama-v3 falcon3",
    Splitting((_like_gpt4(_THREE_DIGITS),)): "smaug-bpe dbrx",
    Splitting((_like_gpt4(_DIGIT),)): "qwen2 deepseek-r1-qwen megrez stablelm2",
    Splitting((_like_gpt4(_DIGIT, r"\p{L}\p{M}"),)): "qwen35",  # Marks stay in their words.
    Splitting((_by_case("", _DIGIT),), True, True): "tekken pixtral",
    Splitting((_by_case(f"(?i:{_CONTRACTION})?", _THREE_DIGITS),)): "gpt-4o",
    Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ): "deepseek-coder",
}
SPLITTINGS = {name: rule for rule, names in _NAMES.items() for name in names.split()}
