"""Who sends a request: the keys that it presents, and its names for itself."""

from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

from cache.shares import NO_TEAM, Team

CALLER = "warmslot.caller"  # Where the server asks for a key, the scope has its owner under this.
# Where agents and gateways name a conversation.
_SESSION_HEADERS = (
    "x-claude-code-session-id",
    "session-id",
    "session_id",
    "x-session-id",
    "x-session-affinity",
    "conversation-id",
    "conversation_id",
    "x-conversation-id",
)


class Caller(NamedTuple):
    key: str = ""  # what its stored responses are filed under
    team: Team = NO_TEAM
    models: frozenset[str] | None = None  # None is all

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Client(NamedTuple):
    """Both are the client's own text."""

    session: str = ""
    user_agent: str = ""


def read_client(scope: Scope) -> Client:
    headers = Headers(scope=scope)
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), "")
    return Client(session, headers.get("user-agent", ""))


def presented_keys(scope: Scope) -> list[str]:
    """OpenAI's clients send a bearer token, Anthropic's `x-api-key`, and some send both."""
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").strip().partition(" ")
    keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return list(filter(None, map(str.strip, keys)))


def read_caller(scope: Scope) -> Caller:
    """A client is known by its key even if the server asks for none."""
    return scope.get(CALLER) or Caller(next(iter(presented_keys(scope)), ""))
