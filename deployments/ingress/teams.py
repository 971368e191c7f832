"""The file of teams: each one's key, weight and models. It is read again when it changes."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from cache.shares import Team
from deployments.api.credentials import Caller
from deployments.config import TEAMS_FILE, StartupError
from deployments.startup.yaml_files import read_yaml

logger = logging.getLogger(__name__)

DEFAULT_TEAM = Team("default")  # of those who have the server's API key
KEY = re.compile("[!-~]+")
_NAME = re.compile(r"[\w.@ -]{1,64}")
_FIELDS = ("key", "key_sha256", "weight", "models")
_WEIGHTS = 0.001, 1000
_CHECK_SECONDS = 2

Teams = dict[bytes, Caller]  # by the digest of the key, which is all that is kept of it


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class TeamsFile:
    def __init__(self, path: str, reserved: Collection[bytes] = ()) -> None:
        """`reserved` has the digests of the server's own keys."""
        if not path.strip():  # Most likely a setting that failed to load.
            raise StartupError(f"{TEAMS_FILE} is empty: give it a value, or unset it")
        self._path, self._reserved = Path(path).expanduser(), reserved
        self._content: bytes | None = b""
        try:
            self.teams = self._read()
        except ValueError as error:
            raise StartupError(f"{TEAMS_FILE}: {error}") from None

    async def follow(self, served: Collection[str]) -> None:
        """A wrong name of a model is only warned of, or it could keep a removed key alive."""
        checked = None
        while True:
            if checked != (named := {m for each in self.teams.values() for m in each.models or ()}):
                checked = named
                if unknown := sorted(named.difference(served)):
                    logger.warning("%s names models that are not served: %s", TEAMS_FILE, unknown)
            await asyncio.sleep(_CHECK_SECONDS)
            await asyncio.to_thread(self.reload)

    def reload(self) -> None:
        """Go by its content, which sees what times and sizes miss, such as a swapped link."""
        content = None
        with suppress(OSError), self._path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").digest()
        if content != self._content:
            self._content = content
            try:
                self.teams = self._read()
            except ValueError as error:
                logger.warning("%s: %s. The teams stay as they were.", TEAMS_FILE, error)

    def _read(self) -> Teams:
        """No error may quote a value, or a name that is not known good: either could be a key."""
        found, teams = read_yaml(self._path, is_secret=True), Teams()
        if not isinstance(found, dict):  # A file that is being written is empty for a moment.
            raise ValueError(f"{self._path} must map each team's name to its key, or be {{}}")
        for number, (name, fields) in enumerate(found.items(), 1):
            try:
                key, caller = _read_team(name, fields)
                if key in teams or key in self._reserved:
                    raise ValueError("its key is another team's, or one of the server's own")
            except ValueError as error:
                raise ValueError(f"{self._path}, team number {number}: {error}") from None
            teams[key] = caller
        return teams


def _read_team(name: str, fields: Any) -> tuple[bytes, Caller]:
    if not _NAME.fullmatch(name) or name == DEFAULT_TEAM.name:
        raise ValueError(
            "a name has up to 64 letters, digits, spaces or _-.@, and is not 'default'"
        )
    given = {n.lower(): v for n, v in fields.items()} if isinstance(fields, dict) else None
    if given is None or len(given) < len(fields) or not given.keys() <= set(_FIELDS):
        raise ValueError(f"its fields can be {', '.join(_FIELDS)}, each once")
    team = Team(name, _read_weight(given.get("weight") or "1"))
    # With a space, so that it is no key. A team keeps its stored responses when its key changes.
    return _read_key(given), Caller(f"team {name}", team, _read_models(given.get("models")))


def _read_key(fields: dict[str, Any]) -> bytes:
    match fields.get("key"), fields.get("key_sha256"):
        # This is how a template writes a secret that it did not find.
        case str(key), _ if key.strip().lower() in ("null", "~", "none"):
            raise ValueError("its key is missing")
        case str(key), None if KEY.fullmatch(key.strip()):
            return digest(key.strip())
        case None, str(text) if re.fullmatch("[0-9a-fA-F]{64}", text.strip()):
            return bytes.fromhex(text)
    raise ValueError(
        "it needs a key in ASCII without spaces, or else a key_sha256 of 64 hex digits"
    )


def _read_weight(text: Any) -> float:
    is_number = isinstance(text, str) and re.fullmatch(r"[0-9]*\.?[0-9]+", text.strip())
    if not (is_number and _WEIGHTS[0] <= float(text) <= _WEIGHTS[1]):
        raise ValueError(f"its weight must be a number from {_WEIGHTS[0]} to {_WEIGHTS[1]}")
    return float(text)


def _read_models(names: Any) -> frozenset[str] | None:
    if names is None:
        return None
    names = names.split(",") if isinstance(names, str) else names
    # An empty value could mean all or none, and guessing all would open every model.
    if not (isinstance(names, list) and all(isinstance(n, str) and n.strip() for n in names)):
        raise ValueError("its models must be a list of names. Leave the field out for all")
    return None if "*" in names else frozenset(name.strip() for name in names)
