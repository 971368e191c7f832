"""Loads a model's tokenizer as its own files define it."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from deployments.startup.model_config import UnsupportedModelError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(model_dir: Path) -> "PreTrainedTokenizerBase":
    """Read tokenizer.json, or else SentencePiece's tokenizer.model, and run none of its code."""
    from transformers import AutoTokenizer  # Takes seconds, so not for every importer.

    problem = f"{model_dir} has no usable tokenizer"
    if not model_dir.is_dir():
        raise UnsupportedModelError(f"{problem}: it is not a folder")
    try:
        loaded = AutoTokenizer.from_pretrained(
            model_dir, local_files_only=True, trust_remote_code=False
        )
        tokenizer: Tokenizer = loaded.backend_tokenizer
        if (file := model_dir / "tokenizer.json").is_file():
            _restore_steps(tokenizer, Tokenizer.from_file(str(file)))
    except Exception as error:  # tokenizers raises plain `Exception`.
        raise UnsupportedModelError(f"{problem}: {error}") from error
    # Given only a config, transformers makes up a tokenizer that has no words.
    if tokenizer.get_vocab_size() <= len(tokenizer.get_added_tokens_decoder()):
        raise UnsupportedModelError(f"{problem}: tokenizer.json is missing or has no vocabulary")
    # Some files keep these from training, and would silently change a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return loaded


def _restore_steps(rebuilt: Tokenizer, own: Tokenizer) -> None:
    """transformers rebuilds a tokenizer from its class's recipe, and so loses what the file adds.

    Its added tokens and its rule for BOS are kept, since tokenizer_config.json has a say in those.
    """
    for step in "normalizer", "pre_tokenizer", "model", "decoder":
        setattr(rebuilt, step, getattr(own, step))
