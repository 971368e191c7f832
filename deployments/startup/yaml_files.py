"""Reads the YAML files that users write."""

from pathlib import Path
from typing import Any

import yaml

from deployments.startup.text_files import read_text

MAX_BYTES = 2**20


def read_yaml(path: Path, is_secret: bool = False) -> Any:
    """Raise a `ValueError` that names the file, and the line if one is at fault.

    In a file that `is_secret` all values stay text, and no error quotes any of it.
    """
    try:
        if path.stat().st_size > MAX_BYTES or len(text := read_text(path)) > MAX_BYTES:
            raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    # Web pages and word processors leave spaces that look plain, and that YAML takes for text.
    text = text.replace("\u00a0", " ")
    loader = yaml.BaseLoader if is_secret else yaml.SafeLoader
    try:
        _check_repeats(path, yaml.compose(text, loader), set())
        return yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = "" if is_secret or not problem else f": {problem}"
        if mark and text[mark.index : mark.index + 1] == "\t":
            cause = ": use spaces in place of tabs"
        raise ValueError(f"{path}{place}: not valid YAML{cause}") from None


def _check_repeats(path: Path, node: yaml.Node | None, seen: set[int]) -> None:
    """YAML's reader would silently keep the last of two entries with one name."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in seen:
        return
    seen.add(id(node))
    lines: dict[str, int] = {}
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            name, child = child
            text, line = str(name.value), name.start_mark.line + 1
            if text in lines:
                raise ValueError(f"{path}, line {line}: this name is also on line {lines[text]}")
            lines[text] = line
        _check_repeats(path, child, seen)
