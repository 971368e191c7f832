"""What the names of GGUF files say: which are shards of one model, and which has a tag."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from deployments.models.config import UnsupportedModelError

_SHARD = re.compile(r"(.*)-(\d{5})(-of-(\d{5}))(\.gguf)", re.IGNORECASE)
_TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*|(?:B|MX|NV)?FP?(?:4|16|32))"
    r"(?![A-Z0-9])"
)
_OTHER_WEIGHTS = (".safetensors", ".safetensors.index.json", ".bin", ".pt", ".pth")


def shard_names(name: str) -> list[str]:
    """Return all the files of the model that this one is part of, in order."""
    if not (match := _SHARD.fullmatch(name)) or not 0 < int(match[2]) <= int(match[4]):
        return [name]
    stem, _, of_count, count, suffix = match.groups()
    return [f"{stem}-{number:05}{of_count}{suffix}" for number in range(1, int(count) + 1)]


def has_only_gguf(names: Iterable[str]) -> bool:
    names = list(names)
    return bool(_models(names)) and not any(name.endswith(_OTHER_WEIGHTS) for name in names)


def choose(names: Iterable[str], tag: str | None, default: str | None = None) -> str:
    """Return the first file of the model that has the tag, or else of the only model."""
    models = _models(names)
    if not models:
        raise UnsupportedModelError("it has no GGUF file")
    if tag is None and len(models) == 1:
        return models[0]
    found = _matching(models, wanted) if (wanted := tag or default) else []
    if len(found) == 1:
        return found[0]
    if tag and found:
        raise UnsupportedModelError(
            f"several files have the tag {tag}. Put one of these after the colon: "
            + ", ".join(found)
        )
    tags = [_tag_of(name) for name in models]
    choices = [
        each if each and tags.count(each) == 1 else name
        for name, each in zip(models, tags, strict=True)
    ]
    problem = f"no GGUF file has the tag {tag}" if tag else "it has several GGUF files"
    raise UnsupportedModelError(
        f"{problem}. Put one of these after a colon: {', '.join(sorted(choices))}"
    )


def _models(names: Iterable[str]) -> list[str]:
    """Return one file for each model. If it is there both whole and split, that is the whole."""
    firsts = {shard_names(name)[0] for name in names if _is_model(name)}
    return sorted(name for name in firsts if (whole := _whole(name)) == name or whole not in firsts)


def _whole(name: str) -> str:
    return match[1] + match[5] if (match := _SHARD.fullmatch(name)) else name


def _is_model(name: str) -> bool:
    """Beside models lie their image encoders, calibration data, and macOS's hidden notes."""
    base = PurePosixPath(name).name.lower()
    is_other = "mmproj" in base or base.startswith(".") or ("imatrix" in base and not _tag_of(name))
    return base.endswith(".gguf") and not is_other


def _tag_of(name: str) -> str | None:
    tags: list[str] = _TAG.findall(name.upper())
    return tags[-1] if tags else None


def _matching(models: list[str], tag: str) -> list[str]:
    """Go by the file's name, then by its format, and then by any whole words in its name."""
    tag = tag.upper()
    words = re.compile(rf"(?<![A-Z0-9]){re.escape(tag)}(?![A-Z0-9_])")
    is_format = _TAG.fullmatch(tag)  # F16 must not find the file that was quantised from F16.
    return (
        [name for name in models if name.upper() == shard_names(tag)[0]]
        or [name for name in models if _tag_of(name) == tag]
        or [name for name in models if _tag_of(name) == f"UD-{tag}"]
        or [name for name in models if not is_format and words.search(name.upper())]
    )
