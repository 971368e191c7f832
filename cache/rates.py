"""What a token costs on this replica, by compute and by copy, as measured while it runs."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from cache.events import Source
from cache.profile import Profile, Work, fit_profile

# Until a replica has computed anything, any copy that works is taken to be worth making.
UNMEASURED_COMPUTE = 0.01
# A smaller step is bound by reading the weights, and says little about the speed of prefill.
_MIN_MEASURED_TOKENS = 64
_MEMORY = 0.8  # the weight that earlier measurements keep at each new one
# A slow source is not used, and so is never measured again. Its recorded time therefore halves
# at this interval, until it looks quick enough for another try.
_HALF_LIFE_SECONDS = 120
_SHAPES, _STEPS_OF_A_SHAPE = 96, 6  # that are kept for the fit
_GOOD_FIT = 0.02  # A profile that errs by less is kept.
_REFIT_SECONDS = 60  # of computing; at first the fits come sooner
_SETTLED_SECONDS = 5  # of computing, after which one warm-up or pause no longer decides the rates


@dataclass(frozen=True, slots=True)
class Rates:
    """Seconds a token, and the profile of a whole step."""

    prefill: float | None = None  # in the latest steps, with their share of all else
    ram: float = 0.0
    disk: float = 0.0
    peer: float = 0.0
    profile: Profile | None = None
    measured: Mapping[Source, float] = field(default_factory=dict)  # the copies, never faded
    is_settled: bool = True  # It has computed for long enough to be compared with others.

    @property
    def compute(self) -> float:
        return self.prefill or UNMEASURED_COMPUTE

    @property
    def steps(self) -> Profile:
        return self.profile or Profile(token_s=self.compute)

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


class _StepFit:
    """Keeps a few recent steps of each shape. The last hundred in a row would all be alike."""

    def __init__(self) -> None:
        self.profile: Profile | None = None
        self._has_decoded = False
        self._steps: dict[tuple[int, ...], deque[tuple[Work, float]]] = {}
        self._seconds = self._last_fit = self._next_fit = 0.0  # of computing
        self._error = 0.0  # the seconds by which the profile has been wrong since the last fit

    def add(self, work: Work, seconds: float) -> None:
        shape = tuple(int(count).bit_length() // 2 for count in work)
        alike = self._steps.pop(shape, None) or deque(maxlen=_STEPS_OF_A_SHAPE)
        alike.append((work, seconds))
        self._steps[shape] = alike
        if len(self._steps) > _SHAPES:
            del self._steps[next(iter(self._steps))]
        self._has_decoded |= not work.prompt_tokens
        self._seconds += seconds
        self._error += abs((self.profile or Profile()).step_seconds(work) - seconds)

    @property
    def is_settled(self) -> bool:
        return self._seconds >= _SETTLED_SECONDS

    def refit_if_due(self) -> None:
        # Steps with a prompt alone cannot tell the cost of a step from that of its tokens.
        if self._seconds < self._next_fit or not self._has_decoded:
            return
        if self._error >= _GOOD_FIT * (self._seconds - self._last_fit):
            self.profile = fit_profile([step for alike in self._steps.values() for step in alike])
        self._error, self._last_fit = 0.0, self._seconds
        self._next_fit = self._seconds + min(self._seconds / 2, _REFIT_SECONDS)


class RateMeter:
    def __init__(self) -> None:
        self._prefill, self._fit = _Average(), _StepFit()
        self._copies: dict[Source, _Average] = {}
        self._unfaded: dict[Source, _Average] = {}

    def stepped(self, work: Work, seconds: float) -> None:
        self._fit.add(work, max(seconds, 1e-6))
        if (num_tokens := work.prompt_tokens + work.decode_tokens) >= _MIN_MEASURED_TOKENS:
            self._prefill.add(num_tokens, seconds, 0.0)
        if self._prefill.tokens:  # Small steps alone cannot tell what a token costs.
            self._fit.refit_if_due()

    def copied(self, source: Source, tokens: int, seconds: float, now: float) -> None:
        average = self._copies.setdefault(source, _Average(updated=now))
        if average.tokens:
            average.seconds = average.faded(now) * average.tokens
        average.add(tokens, seconds, now)
        self._unfaded.setdefault(source, _Average()).add(tokens, seconds, now)

    def read(self, now: float) -> Rates:
        prefill = self._prefill.faded(0.0) if self._prefill.tokens else None
        copies = {name: mean.faded(now) for name, mean in self._copies.items()}
        measured = {name: mean.seconds / mean.tokens for name, mean in self._unfaded.items()}
        profile, is_settled = self._fit.profile, self._fit.is_settled
        return Rates(prefill, **copies, profile=profile, measured=measured, is_settled=is_settled)
