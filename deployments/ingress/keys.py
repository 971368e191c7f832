"""The API key and the admin key. They come from the environment, and are kept only as digests."""

import hashlib
import hmac
import os
import re
from collections.abc import Collection

from deployments.config import ADMIN_KEY, API_KEY, StartupError


class Key:
    def __init__(self, variable: str, secret: str) -> None:
        self.variable = variable
        self._digest = _digest(secret)

    def opens(self, authorization: str) -> bool:
        scheme, _, token = authorization.strip().partition(" ")
        # Digests have one length, so the time does not even tell the key's.
        matches = hmac.compare_digest(_digest(token.strip()), self._digest)
        return matches and scheme.lower() == "bearer"


class Keys:
    def __init__(self, required: Collection[str] = ()) -> None:
        """Read this process's environment, which must have the `required` variables."""
        if missing := sorted(set(required).difference(os.environ)):
            raise StartupError(f"{missing[0]} is set where the server was built, but not here")
        self.api = _read(API_KEY)
        self.admin = _read(ADMIN_KEY) or self.api


def _read(variable: str) -> Key | None:
    if variable not in os.environ:
        return None
    secret = os.environ[variable].strip()  # A key from a file often ends with a newline.
    if not secret:  # Most likely a secret that failed to load, which must not open the server.
        raise StartupError(f"{variable} is empty: give it a value, or unset it")
    if not re.fullmatch("[!-~]+", secret):
        raise StartupError(f"{variable} must be printable ASCII without spaces")
    return Key(variable, secret)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
