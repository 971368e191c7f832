"""Loads a model's tokenizer as its own files define it, or its own code if that is trusted."""

import inspect
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tokenizers import Tokenizer

from deployments.models.config import UnsupportedModelError, read_config

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_STANDARD_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_REMEDY = (
    "It comes with Python code of its own, which was not run. If you trust that code, set "
    'engine=vllm and engine_args={"trust_remote_code": true}'
)
# Where tokenizers tend to differ: spaces, digits, case, scripts and Unicode's normal forms.
_SAMPLES = (
    "Hello, world! It's 1234567.89, and WE'LL see.",
    "  def camelCase(x):\r\n\treturn {'a': x}   \n\n\n ",
    "你好世界abc。こんにちは Привет مرحبا 🙂 caf\u00e9 cafe\u0301 \ufb01",
)


def load_tokenizer(model_dir: Path, runs_code: bool = False) -> "PreTrainedTokenizerBase":
    """Return a tokenizer that has a `backend_tokenizer`, even if it is written in Python."""
    from transformers import AutoTokenizer  # Takes seconds, so not for every importer.

    problem = f"{model_dir} has no usable tokenizer"
    if not model_dir.is_dir():
        raise UnsupportedModelError(f"{problem}: it is not a folder")
    has_code = False
    try:
        has_code = _has_code(model_dir)
        if has_code and runs_code:
            loaded = _run_code(model_dir)
        elif has_code and not any((model_dir / name).is_file() for name in _STANDARD_FILES):
            # transformers may guess at a tiktoken file's rule for splitting, and be wrong silently.
            raise ValueError("tokenizer.json is missing")
        else:
            loaded = _read_files(model_dir, AutoTokenizer)
    except Exception as error:  # tokenizers raises plain `Exception`, and a model's code anything.
        reason = str(error)
        if (
            has_code and not runs_code
        ):  # Further lines give transformers' remedy, which is not ours.
            reason = reason.partition("\n")[0].rstrip(". ") + f". {_REMEDY}"
        raise UnsupportedModelError(f"{problem}: {reason}") from error
    # Some files keep these from training, and would silently change a prompt.
    loaded.backend_tokenizer.no_truncation()
    loaded.backend_tokenizer.no_padding()
    return loaded


def takes_grammars(loaded: "PreTrainedTokenizerBase") -> bool:
    """Whether the engine can enforce a grammar with this tokenizer."""
    return not getattr(loaded, "lacks_grammars", False)


def _has_code(model_dir: Path) -> bool:
    classes = read_config(model_dir / "tokenizer_config.json", optional=True).get("auto_map")
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _read_files(model_dir: Path, reader: Any) -> "PreTrainedTokenizerBase":
    """Read tokenizer.json, or else SentencePiece's tokenizer.model, and run no code."""
    loaded: PreTrainedTokenizerBase = reader.from_pretrained(
        model_dir, local_files_only=True, trust_remote_code=False
    )
    tokenizer: Tokenizer = loaded.backend_tokenizer
    _restore_steps(tokenizer, model_dir)
    # Given only a config, transformers makes up a tokenizer that has no words.
    if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()):
        raise ValueError("tokenizer.json is missing or has no vocabulary")
    return loaded


def _run_code(model_dir: Path) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    loaded: Any = AutoTokenizer.from_pretrained(model_dir, trust_remote_code=True)
    # vLLM gives llguidance the tokenizer as it is here, and llguidance needs its decoder.
    loaded.lacks_grammars = not loaded.is_fast or loaded.backend_tokenizer.decoder is None
    if loaded.is_fast:
        _restore_steps(loaded.backend_tokenizer, model_dir)
    else:
        loaded.backend_tokenizer = _stand_in(loaded, model_dir)
    # The API refuses a template variable that has the name of one of this method's arguments.
    # Arguments that a model adds, such as Kimi's `thinking`, are meant for clients, so the
    # signature lists only transformers' own.
    render: Any = partial(loaded.apply_chat_template)
    render.__signature__ = inspect.signature(PreTrainedTokenizerBase.apply_chat_template)
    loaded.apply_chat_template = render
    return cast("PreTrainedTokenizerBase", loaded)


def _stand_in(loaded: "PreTrainedTokenizerBase", model_dir: Path) -> Tokenizer:
    """Return a tokenizer of the `tokenizers` library that does what the Python one does."""
    from transformers import PreTrainedTokenizerFast

    from deployments.startup import tiktoken_bpe

    name = type(loaded).__name__
    if encoding := tiktoken_bpe.find_encoding(loaded):
        tokenizer: Tokenizer = tiktoken_bpe.rebuild(loaded, encoding)
        if text := _first_difference(loaded, tokenizer):
            raise ValueError(f"{name} does more than tiktoken to {text!r}: add a tokenizer.json")
        return tokenizer
    try:  # `AutoTokenizer` would insist on the model's class.
        tokenizer = _read_files(model_dir, PreTrainedTokenizerFast).backend_tokenizer
    except Exception as error:
        message = f"{name} is built on neither tokenizers nor tiktoken: add a tokenizer.json"
        raise ValueError(message) from error
    if text := _first_difference(loaded, tokenizer):
        logger.warning("The tokenizer's files are used, but %s differs on %r", name, text)
    return tokenizer


def _first_difference(loaded: "PreTrainedTokenizerBase", tokenizer: Tokenizer) -> str | None:
    for text in (*_SAMPLES, *(f"a {name} b" for name in loaded.get_added_vocab())):
        if loaded(text)["input_ids"] != tokenizer.encode(text).ids:
            return text
    return None


def _restore_steps(rebuilt: Tokenizer, model_dir: Path) -> None:
    """transformers rebuilds a tokenizer from its class's recipe, and so loses what the file adds.

    Its added tokens and its rule for BOS are kept, since tokenizer_config.json has a say in those.
    """
    if (file := model_dir / "tokenizer.json").is_file():
        own = Tokenizer.from_file(str(file))
        for step in "normalizer", "pre_tokenizer", "model", "decoder":
            setattr(rebuilt, step, getattr(own, step))
