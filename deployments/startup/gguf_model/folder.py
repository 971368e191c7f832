"""Makes the folder that stands for a GGUF model, once, in the user's cache.

It holds the config, the tokenizer and an index of the tensors, which stay in the GGUF files.
"""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from deployments import models
from deployments.config import cache_home
from deployments.models.config import UnsupportedModelError
from deployments.models.registry import read_architecture
from deployments.startup.gguf_model.config import (
    model_config,
    read_architecture_name,
    sampling_defaults,
)
from deployments.startup.gguf_model.header import Header
from deployments.startup.gguf_model.index import GgufIndex, is_gguf, stamp
from deployments.startup.gguf_model.names import shard_names
from deployments.startup.gguf_model.tensors import locate_tensors, rope_divisors
from deployments.startup.gguf_model.vocabulary import Vocabulary


def folder_for(file: Path) -> Path:
    """`file` may be any shard. Other files, or other code to convert them, get another folder."""
    files = _find_shards(file)
    stamps = [stamp(each) for each in files]
    key = json.dumps([_converter_digest(), list(map(str, files)), stamps])
    folder = cache_home() / "gguf" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if is_gguf(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            (draft := Path(scratch, "model")).mkdir()
            _convert(files, stamps, draft)
            for path in draft.iterdir():  # Or a crash could leave a folder of empty files.
                with path.open("rb") as written:
                    os.fsync(written)
            draft.rename(folder)
    except OSError as error:
        if not is_gguf(folder):  # If it is, another process has been quicker.
            raise UnsupportedModelError(
                f"cannot write its config and tokenizer to {folder}: {error.strerror}. "
                "XDG_CACHE_HOME chooses another place"
            ) from None
    return folder


def _find_shards(file: Path) -> list[Path]:
    # The name of a link counts, as in the hub's cache, unless only its target's tells of shards.
    if len(shard_names(file.name)) == 1 and len(shard_names(file.resolve().name)) > 1:
        file = file.resolve()
    files = [file.parent.resolve() / name for name in shard_names(file.name)]
    for each in files:
        if not each.is_file():
            raise UnsupportedModelError(f"the shard {each.name} is missing from {each.parent}")
    return files


def _converter_digest() -> str:
    sources = sorted([*Path(__file__).parent.glob("*.py"), *Path(models.__path__[0]).rglob("*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _convert(files: list[Path], stamps: list[str], folder: Path) -> None:
    shards = [Header(file) for file in files]
    _check_order(shards)
    read_architecture_name(shards[0])  # A file of another kind may have no vocabulary.
    vocabulary = Vocabulary(shards[0])
    names = {name for shard in shards for name in shard.tensors}
    config: dict[str, Any] = model_config(shards[0], names, len(vocabulary.tokens)) | {
        "bos_token_id": vocabulary.bos,
        "eos_token_id": vocabulary.eos,
        "pad_token_id": None,  # A family's default may lie outside this vocabulary.
    }
    if divisors := rope_divisors(shards, config.get("global_head_dim", config["head_dim"])):
        config["rope_divisors"] = divisors
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    GgufIndex(files, stamps, locate_tensors(shards, read_architecture(folder))).write(folder)
    generation = {**sampling_defaults(shards[0]), "eos_token_id": vocabulary.stop_tokens}
    for name, text in {
        "generation_config.json": json.dumps(generation, indent=2),
        "tokenizer_config.json": json.dumps(vocabulary.tokenizer_config(), indent=2),
        "tokenizer.json": vocabulary.tokenizer().to_str(),
    }.items():
        (folder / name).write_text(text, encoding="utf-8")


def _check_order(shards: list[Header]) -> None:
    for number, shard in enumerate(shards):
        own, count = shard.get("split.no", int, 0), shard.get("split.count", int, 1) or 1
        if (own, count) != (number, len(shards)):
            raise UnsupportedModelError(
                f"{shard.path} says that it is shard {own + 1} of {count}, so its name must end "
                f"in -{own + 1:05}-of-{count:05}.gguf, with the other shards beside it"
            )
