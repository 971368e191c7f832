"""Reads a text file as people save it: in UTF-8 or UTF-16, with any line ends, gzipped or not."""

import gzip
import json
import zlib
from pathlib import Path

_GZIP_MAGIC = b"\x1f\x8b"


def read_text(file: Path) -> str:
    """Raise `OSError`, or a `ValueError` that names the file."""
    raw = file.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(_GZIP_MAGIC) else raw
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{file}: the gzip data is damaged: {error}") from None
    encoding = json.detect_encoding(raw)
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: not {encoding} text; save it as UTF-8") from None
