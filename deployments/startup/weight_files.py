"""Which files in a model's folder hold its weights."""

from pathlib import Path, PurePosixPath

from deployments.models.config import UnsupportedModelError, read_config
from deployments.startup.gguf_model.index import is_gguf, read_index

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(model_dir: Path) -> list[Path]:
    """As in transformers, a single file wins over an index, which may be left from before it."""
    if is_gguf(model_dir):
        return read_index(model_dir).files
    if (model_dir / SINGLE).is_file():
        return [model_dir / SINGLE]
    if not (model_dir / INDEX).is_file():
        raise UnsupportedModelError(
            f"{model_dir} has neither {SINGLE} nor {INDEX}: only safetensors weights are read"
        )
    files = [model_dir / name for name in shard_names(model_dir)]
    for file in files:
        if not file.is_file():
            raise UnsupportedModelError(
                f"the shard {file.name}, which {INDEX} names, is missing from {model_dir}"
            )
    return files


def shard_names(model_dir: Path) -> list[str]:
    """Return the files that the index names, whether or not they are there yet."""
    index = model_dir / INDEX
    tensors = read_config(index).get("weight_map")
    if not tensors or not isinstance(tensors, dict):
        raise UnsupportedModelError(f"{index} has no valid weight_map")
    for name in tensors.values():
        # The names decide what is downloaded, so they must not bring in code or pickles.
        if not isinstance(name, str) or not name.endswith(".safetensors"):
            raise UnsupportedModelError(f"{index} names {name!r}, which is not a safetensors file")
    paths = {PurePosixPath(name) for name in set(tensors.values())}
    for path in paths:
        if len(path.parts) > 1 or "\\" in path.name:
            raise UnsupportedModelError(
                f"{index} names {str(path)!r}, which is not directly in the model's folder"
            )
    return sorted(path.name for path in paths)
