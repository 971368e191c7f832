"""What a token costs on this replica, by compute and by copy, as measured while it runs."""

from dataclasses import dataclass

from cache.events import Source

# Until a replica has computed anything, any copy that works is taken to be worth making.
UNMEASURED_COMPUTE = 0.01
# A smaller step is bound by reading the weights, and says little about the speed of prefill.
MIN_MEASURED_TOKENS = 64
_MEMORY = 0.8  # the weight that earlier measurements keep at each new one
# A slow source is not used, and so is never measured again. Its recorded time therefore halves
# at this interval, until it looks quick enough for another try.
_HALF_LIFE_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Rates:
    """Seconds a token."""

    prefill: float | None = None
    ram: float = 0.0
    disk: float = 0.0
    peer: float = 0.0

    @property
    def compute(self) -> float:
        return self.prefill or UNMEASURED_COMPUTE

    def of(self, source: Source) -> float:
        seconds: float = getattr(self, source)
        return seconds

    def beats_computing(self, source: Source) -> bool:
        return self.of(source) < self.compute


@dataclass(slots=True)
class _Average:
    tokens: float = 0.0
    seconds: float = 0.0
    updated: float = 0.0

    def add(self, tokens: int, seconds: float, now: float) -> None:
        self.tokens = self.tokens * _MEMORY + tokens
        self.seconds = self.seconds * _MEMORY + seconds
        self.updated = now

    def faded(self, now: float) -> float:
        fading: float = 0.5 ** ((now - self.updated) / _HALF_LIFE_SECONDS)
        return self.seconds / self.tokens * fading


class RateMeter:
    def __init__(self) -> None:
        self._prefill = _Average()
        self._copies: dict[Source, _Average] = {}

    def computed(self, tokens: int, seconds: float) -> None:
        self._prefill.add(tokens, seconds, 0.0)

    def copied(self, source: Source, tokens: int, seconds: float, now: float) -> None:
        average = self._copies.setdefault(source, _Average(updated=now))
        if average.tokens:
            average.seconds = average.faded(now) * average.tokens
        average.add(tokens, seconds, now)

    def read(self, now: float) -> Rates:
        prefill = self._prefill.faded(0.0) if self._prefill.tokens else None
        return Rates(prefill, **{name: mean.faded(now) for name, mean in self._copies.items()})
