"""The shape of vLLM's cache, which only its workers know. They leave it in a file at start-up."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class Geometry:
    problem: str | None  # why it cannot be stored
    followed_group: int  # the group of layers whose events feed the index
    num_ranks: int = 1
    bytes_per_token: int = 1  # over all ranks
    layout: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_bytes()))

    def write(self, path: Path) -> None:
        own = path.with_suffix(f".{os.getpid()}")  # Every worker writes it.
        own.write_text(json.dumps(asdict(self)))
        own.replace(path)

    def for_fingerprint(self) -> str:
        """Stored chunks are found by this very text, so it must not follow changes to the class."""
        return (
            f"Geometry(problem={self.problem!r}, followed_group={self.followed_group}, "
            f"num_ranks={self.num_ranks}, bytes_per_token={self.bytes_per_token}, "
            f"layout={self.layout!r})"
        )
