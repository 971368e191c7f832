"""Decides who gets in, from a request's head alone: keys, and the origin of web pages."""

import logging
import os
import socket
from collections.abc import Collection, Sequence
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.routing import BaseRoute, Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from cache.shares import NO_TEAM
from deployments.api.credentials import CALLER, Caller, presented_keys
from deployments.api.deadlines import Deadlines, shutting_down
from deployments.api.errors import ApiError
from deployments.api.refusals import refusal
from deployments.config import ADMIN_KEY, API_KEY, TEAMS_FILE, StartupError
from deployments.ingress.teams import DEFAULT_TEAM, KEY, TeamsFile, digest

logger = logging.getLogger(__name__)

NO_KEY_WARNING = f"anyone who can reach this server can use it. Set {API_KEY} to demand a key."

_OPEN = {"/health", "/metrics", "/docs", "/openapi.json"}
_ANY_PATH = Route("/{path:path}", Response())


class Keys:
    """Keys are kept only as digests, so the time of a lookup tells nothing of them."""

    def __init__(self, required: Collection[str] = ()) -> None:
        """Read this process's environment, which must have the `required` variables."""
        if missing := sorted(set(required).difference(os.environ)):
            raise StartupError(f"{missing[0]} is set where the server was built, but not here")
        self._api, self._admin = _read(API_KEY), _read(ADMIN_KEY)
        path, own = os.environ.get(TEAMS_FILE), list(filter(None, (self._api, self._admin)))
        self.file = None if path is None else TeamsFile(path, own)
        self.guard_api = bool(self._api or self.file)
        self.guard_admin = bool(self._admin or self.guard_api)

    def check_api(self, presented: Sequence[str]) -> Caller:
        for key in presented:
            if self.file and (caller := self.file.teams.get(digest(key))):
                return caller
            if digest(key) == self._api:
                return Caller(key, DEFAULT_TEAM if self.file else NO_TEAM)
        raise _send_key("your team's key" if self.file else f"the server's {API_KEY}")

    def check_admin(self, presented: Sequence[str]) -> Caller:
        """A team's key never opens these routes, even if no other does."""
        for key in presented:
            if digest(key) == (self._admin or self._api):
                return Caller(key, DEFAULT_TEAM if self.file else NO_TEAM)
        raise _send_key(f"the server's {API_KEY if self._api and not self._admin else ADMIN_KEY}")


def _read(variable: str) -> bytes | None:
    if variable not in os.environ:
        return None
    secret = os.environ[variable].strip()  # A key from a file often ends with a newline.
    if not secret:  # Most likely a secret that failed to load, which must not open the server.
        raise StartupError(f"{variable} is empty: give it a value, or unset it")
    if not KEY.fullmatch(secret):
        raise StartupError(f"{variable} must be printable ASCII without spaces")
    return digest(secret)


def _send_key(which: str) -> ApiError:
    message = f"Send {which} in the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
    return ApiError(message, status=401, code="invalid_api_key")


def protect(app: FastAPI, keys: Keys, deadlines: Deadlines) -> None:
    app.add_middleware(_Guard, keys=keys, deadlines=deadlines, routes=app.routes)
    if keys.guard_admin:
        _offer_key_in_docs(app)


def is_loopback(host: str) -> bool:
    address = _as_address(host)
    return address is not None and address.is_loopback


class _Guard:
    def __init__(
        self, app: ASGIApp, keys: Keys, deadlines: Deadlines, routes: Sequence[BaseRoute]
    ) -> None:
        self._app, self._keys, self._deadlines, self._routes = app, keys, deadlines, routes
        self._has_warned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                self._check(scope)
            except ApiError as error:
                await refusal(error, scope)(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        path = _route_path(scope)
        if self._deadlines.is_draining and path != "/metrics":
            raise shutting_down()
        if path in _OPEN and scope["method"] in ("GET", "HEAD"):
            return
        # Whatever is not listed needs the admin key, so a new route is never open by mistake.
        is_admin = not (path.startswith("/v1/") or path in ("/tokenize", "/detokenize"))
        if is_admin and all(route.matches(scope)[0] == Match.NONE for route in self._routes):
            return  # It gets a 404. Asking for a key would send its user looking for one.
        if self._keys.guard_admin if is_admin else self._keys.guard_api:
            check = self._keys.check_admin if is_admin else self._keys.check_api
            scope[CALLER] = check(presented_keys(scope))
            return
        headers = Headers(scope=scope)
        on_loopback = is_loopback((scope.get("server") or [""])[0])
        if not (on_loopback or self._has_warned):
            self._has_warned = True
            logger.warning("A request came from beyond loopback: %s", NO_KEY_WARNING)
        _check_origin(headers)
        # A browser sends Origin with all but GET and HEAD. Without it, this is a tool behind a
        # tunnel, or a page that can only read.
        if on_loopback and (is_admin or "origin" in headers):
            _check_host(headers.get("host", "localhost"))


def _route_path(scope: Scope) -> str:
    """Return the path below any prefix. Starlette works it out, so its router cannot disagree."""
    _, matched = _ANY_PATH.matches(scope)
    return f"/{matched['path_params']['path']}" if matched else ""


def _check_origin(headers: Headers) -> None:
    origin = headers.get("origin")
    if origin is not None and origin.partition("://")[2] != headers.get("host"):
        message = f"A page on another origin may not use a server that has no {API_KEY}."
        raise ApiError(message, status=403, code="foreign_origin")


def _check_host(host: str) -> None:
    """Refuse a name that a stranger's DNS could have pointed at this machine."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower()
    is_own = name in ("localhost", socket.gethostname().lower()) or name.endswith(".localhost")
    if not is_own and _as_address(name) is None:
        message = f"Reach this server as localhost or by its address, or give it a {API_KEY}."
        raise ApiError(message, status=403, code="foreign_host")


@lru_cache(maxsize=16)
def _as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host.removeprefix("::ffff:"))  # IPv4, on a socket that takes both
    except ValueError:
        return None


def _offer_key_in_docs(app: FastAPI) -> None:
    describe = app.openapi

    def describe_with_key() -> dict[str, Any]:
        description = describe()
        schemes = {"key": {"type": "http", "scheme": "bearer"}}
        components = description.get("components", {}) | {"securitySchemes": schemes}
        return description | {"components": components, "security": [{"key": []}]}

    app.openapi = describe_with_key  # type: ignore[method-assign]
