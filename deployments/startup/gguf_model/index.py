"""Where a GGUF model's tensors lie, so that an engine reads them without parsing any header."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from deployments.models.config import UnsupportedModelError, read_config

_NAME = "gguf.index.json"
FLOAT_FORMATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    shard: int
    offset: int
    num_bytes: int
    format: str  # ggml's name for it
    shape: list[int]


@dataclass(frozen=True, slots=True)
class GgufIndex:
    files: list[Path]
    stamps: list[str]
    tensors: dict[str, StoredTensor]

    @property
    def formats(self) -> list[str]:
        """The formats of the matrices, the one with the most bytes first."""
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            if len(tensor.shape) > 1:
                sizes[tensor.format] += tensor.num_bytes
        return [name for name, _ in sizes.most_common()]

    def write(self, model_dir: Path) -> None:
        (model_dir / _NAME).write_text(json.dumps(asdict(self), default=str))


def is_gguf(model_dir: Path) -> bool:
    return (model_dir / _NAME).is_file()


def read_index(model_dir: Path) -> GgufIndex:
    raw = read_config(model_dir / _NAME)
    tensors = {name: StoredTensor(**fields) for name, fields in raw["tensors"].items()}
    index = GgufIndex([Path(name) for name in raw["files"]], raw["stamps"], tensors)
    for file, earlier in zip(index.files, index.stamps, strict=True):
        if stamp(file) != earlier:
            raise UnsupportedModelError(f"{file} has changed since it was opened: start again")
    return index


def stamp(file: Path) -> str:
    """Return what any write to a file changes, even by a copy that keeps the time of writing."""
    try:
        status = file.stat()
    except OSError as error:
        raise UnsupportedModelError(f"cannot read {file}: {error.strerror}") from None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
