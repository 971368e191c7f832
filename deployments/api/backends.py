"""The models behind one URL, and which of them a request means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cache.shares import Team
from deployments.api.credentials import Caller
from deployments.api.errors import ApiError
from deployments.api.rewrites.detector import Detector
from deployments.api.rewrites.tally import Tally
from deployments.api.served_model import ServedModel
from deployments.protocol import Engine, OverloadedError, Request, Start, Tap

_MAX_LISTED = 20  # names in an error


class Observer(Protocol):
    """Times a model's tokens. It is called on the event loop, so no method may block."""

    def first_token(self, seconds: float) -> None:
        """A request got its first tokens, this long after it arrived."""

    def next_tokens(self, seconds_each: float, count: int) -> None:
        """`count` more tokens came together, and share the time since the ones before."""


class Replicas:
    """What the API asks of the replicas besides answers. These stand-ins have none to ask."""

    def has_room(self, team: Team) -> bool:
        """Say whether some queue would take a request. Safe on any thread."""
        return True

    def find_place(self, request_id: str) -> Start | None:
        """Say where a request was sent. A replica itself says so only with the first token."""
        return None

    def tap(self, request_id: str, tap: Tap) -> None:
        """Offer a running request's further tokens to `tap`, where that can be done."""

    def is_quiet(self, replica_id: str) -> bool:
        """Say whether a replica may well be idle soon."""
        return False

    async def prefill_ahead(self, replica_id: str, request: Request, after: str) -> None:
        """Leave it the start of the prompt that will follow the request `after`."""

    def end_lease(self, replica_id: str, request_id: str) -> None:
        """Tell it, without waiting, that a request's conversation will not come back."""


@dataclass(frozen=True)
class Backend:
    """One model with its adapters, and all that runs it."""

    engine: Engine
    model: ServedModel
    observer: Observer
    replicas: Replicas = field(default_factory=Replicas)
    detector: Detector = field(default_factory=Detector)
    rewrites: Tally = field(default_factory=Tally)

    @property
    def names(self) -> Mapping[str, str]:
        return self.model.names


@dataclass(frozen=True)
class Unloaded:
    """Stands for a model whose files this ingress has not been able to read yet."""

    names: Mapping[str, str]


class Selection:
    """The models that one request may use, and the one that it turns out to name."""

    def __init__(self, backends: Sequence[Backend | Unloaded], caller: Caller) -> None:
        self._backends, self._caller = backends, caller
        self._loaded = [each for each in backends if isinstance(each, Backend)]
        self.chosen = self._loaded[0] if len(backends) == 1 else None

    @property
    def backend(self) -> Backend:
        assert self.chosen, "the body has not been read"
        return self.chosen

    def names(self) -> dict[str, tuple[Backend | Unloaded, str]]:
        """Return each name that the caller may use, and the model or adapter that it means."""
        return {
            name: (backend, meant)
            for backend in self._backends
            for name, meant in backend.names.items()
            if self._caller.may_use(meant)
        }

    def choose(self, name: object) -> ServedModel:
        """Without a name, take the first. The body's schema refuses one that is not text."""
        names = self.names()
        if not isinstance(name, str):
            found = next(iter(names.values()), None)
        else:
            # Another team's model must not be answered for by the one that takes any name.
            is_taken = any(name in backend.names for backend in self._backends)
            found = names.get(name if is_taken else "*")
        if not found:
            raise _not_served(str(name or "")[:200], [meant for _, meant in names.values()])
        backend, meant = found
        if isinstance(backend, Unloaded):
            message = f"The files of {meant!r} cannot be read. The server's log says why."
            raise ApiError(message, status=503, code="unavailable")
        self.chosen = backend
        return backend.model.seen_as(meant, self._caller.team)

    def check_room(self) -> None:
        """Until the model is known, any that has room will do."""
        backends = [self.chosen] if self.chosen else self._loaded
        if not any(backend.replicas.has_room(self._caller.team) for backend in backends):
            raise OverloadedError("Every replica's queue is full.")


def _not_served(name: str, served: list[str]) -> ApiError:
    listed = list(map(repr, dict.fromkeys(served)))
    message = f"{name!r} is not served here."
    if len(listed) == 1:
        message += f" The model is {listed[0]}. The setting model_aliases gives it other names."
    elif listed:
        message += f" The models are {', '.join(listed[:_MAX_LISTED])}"
        message += " and more." if len(listed) > _MAX_LISTED else "."
    return ApiError(message, "model", status=404, code="model_not_found")
