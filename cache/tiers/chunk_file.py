"""One chunk on disk. docs/tiers.md describes the format."""

import hashlib
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from cache.hashing import BlockHash

VERSION = 1
_MAGIC = b"WARMSLOT"
_FIELDS = struct.Struct("<8sII32s32sQ")  # magic, version, tokens, fingerprint, key, payload bytes
HEADER_BYTES = _FIELDS.size + hashlib.sha256().digest_size
_NAME = re.compile(r"([0-9a-f]{16})-([0-9a-f]{32}|[0-9a-f]{64})-(0|[1-9][0-9]{0,8})\.wskv")
PARTIAL = ".partial"


class DamagedChunkError(Exception):
    """The file is not, to the last bit, the chunk that was asked for."""


@dataclass(frozen=True, slots=True)
class ChunkName:
    model: str  # the start of the fingerprint
    key: BlockHash
    depth: int

    def __str__(self) -> str:
        return f"{self.model}-{self.key.hex()}-{self.depth}.wskv"

    @classmethod
    def parse(cls, name: str) -> "ChunkName | None":
        """Return None for a file that is not ours."""
        match = _NAME.fullmatch(name)
        return cls(match[1], bytes.fromhex(match[2]), int(match[3])) if match else None


def write_chunk(
    descriptor: int, fingerprint: bytes, key: BlockHash, num_tokens: int, payload: memoryview
) -> None:
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(_header(fingerprint, key, num_tokens, payload))
        file.write(payload)


def read_chunk(
    path: Path, fingerprint: bytes, key: BlockHash, num_tokens: int, payload: memoryview
) -> None:
    """Fill `payload`. The header must be exactly the one that we would write for those bytes."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        is_whole = file.readinto(payload) == len(payload) and not file.read(1)
    if not is_whole or header != _header(fingerprint, key, num_tokens, payload):
        raise DamagedChunkError(f"{path.name} is damaged")


def _header(fingerprint: bytes, key: BlockHash, num_tokens: int, payload: memoryview) -> bytes:
    fields = _FIELDS.pack(_MAGIC, VERSION, num_tokens, fingerprint, key, len(payload))
    checksum = hashlib.sha256(fields)
    checksum.update(payload)
    return fields + checksum.digest()
