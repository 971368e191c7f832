"""Turns the options of `warmslot simulate` into scenarios, or says what is wrong with them."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

from deployments.replay.profiles import ProfileFile
from deployments.replay.simulation.scenario import PARTS, POLICIES, Scenario

Settings = dict[str, Any]  # by the names of a scenario's fields

CLOSED_LOOP = ("duration_s", "warm_up_s", "max_think_s", "seed")
MOST_SESSIONS = 10_000

_NUMBER = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)([kmg]?)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_LARGEST = 10**15
_BOUNDS = {"sessions": MOST_SESSIONS, "duration_s": 7 * 24 * 3600, "jobs": 256, "ingresses": 256}
_COUNTS = ("replicas", "ingresses", "sessions", "max_running", "seed", "jobs")
_WHOLE = (*_COUNTS, "cache_tokens", "ram_tokens", "disk_tokens", "max_batch_tokens", "kv_bytes")
_MAY_BE_ZERO = (
    *("ram_tokens", "disk_tokens", "event_delay_s", "max_hold_s"),
    *("warm_up_s", "max_think_s", "seed"),
)
_VLLM_LIMITS = {"max_batch_tokens": 8192, "max_running": 1024}


class OptionError(ValueError):
    pass


def flag(field: str) -> str:
    return "--" + field.removesuffix("_s").replace("_", "-")


def read_names(option: str, given: Sequence[str], known: Collection[str]) -> list[str]:
    spellings = {name.replace("_", "-"): name for name in known}
    names = []
    for word in _words(given):
        if (name := spellings.get(word.replace("_", "-"))) is None:
            raise OptionError(f"{option}: {word!r} is not one of {', '.join(sorted(known))}")
        names.append(name)
    return list(dict.fromkeys(names))


def read_numbers(field: str, given: Sequence[str]) -> list[Any]:
    for text in given:
        # Counts are small, so 64,128 is two of them. Only 1,000 cannot be.
        groups = r"(,\d{3})*,0\d\d(,\d{3})*" if field in _COUNTS else r"(,\d{3})+"
        if re.fullmatch(r"[1-9]\d{0,2}" + groups, text.strip()) and field != "max_hold_s":
            raise OptionError(
                f"{flag(field)}: {text!r} could be one number or several: "
                "leave out the commas, or repeat the option"
            )
    return list(dict.fromkeys(read_number(field, word) for word in _words(given)))


def read_number(field: str, text: str) -> Any:
    """Return an int or a float, as the field needs."""
    word = text.strip().lower()
    if match := _NUMBER.fullmatch(word.replace("_", "")):
        number = Decimal(match[1]) * _MULTIPLES[match[2]]  # As floats, 1.1k is not whole.
        if number > (most := _BOUNDS.get(field, _LARGEST)):
            raise OptionError(f"{flag(field)}: {word!r} is too large: the most is {most:,}")
        if (float(number) or field in _MAY_BE_ZERO) and not (field in _WHOLE and number % 1):
            return int(number) if field in _WHOLE else float(number)
    kind = "a whole number" if field in _WHOLE else "a number"
    bound = "of 0 or more" if field in _MAY_BE_ZERO else "above 0"
    raise OptionError(f"{flag(field)}: {word!r} is not {kind} {bound}")


def _words(given: Sequence[str]) -> list[str]:
    return [word.strip().lower() for text in given for word in text.split(",")]


def list_scenarios(
    policy: Sequence[str],
    without: Sequence[str],
    values: Mapping[str, Sequence[Any]],
    profile: ProfileFile | None,
) -> list[Scenario]:
    """Return every combination of the policies and of the values that were given for each field."""
    policies = read_names("--policy", policy, (*POLICIES, "all"))
    policies = list(POLICIES) if "all" in policies else policies
    parts = frozenset(read_names("--without", without, PARTS))
    if parts and "warmslot" not in policies:
        raise OptionError("--without leaves out parts of warmslot, which --policy does not name")
    scenarios = []
    for combination in itertools.product(*values.values()):
        settings = _complete(dict(zip(values, combination, strict=True)), profile)
        for name in policies:
            left_out = parts if name == "warmslot" else frozenset()
            scenarios.append(Scenario(name, **settings, without=left_out))
    return scenarios


def _complete(given: Settings, profile: ProfileFile | None) -> Settings:
    """Add what the options imply. An option wins over the profile, and that over the engine."""
    implied = _settings_of(profile) if profile else {}
    if "copy_rate" in given:  # It sets the tiers' rates too.
        implied |= {"ram_rate": None, "disk_rate": None}
    settings = implied | given | _warm_up(given)
    return _VLLM_LIMITS | settings if settings.get("engine") == "vllm" else settings


def _settings_of(profile: ProfileFile) -> Settings:
    settings = {
        "profile": profile.profile,
        "prefill_rate": 1 / max(profile.token_s, 1 / _LARGEST),
        "step_s": 0.0,
        "engine": profile.engine,
        "max_batch_tokens": profile.max_batch_tokens,
        "max_running": profile.max_running,
        "ram_rate": profile.ram_rate,
        "disk_rate": profile.disk_rate,
        "copy_rate": profile.peer_rate,
    }
    return {field: value for field, value in settings.items() if value is not None}


def _warm_up(given: Settings) -> Settings:
    for field in CLOSED_LOOP:
        if field in given and "sessions" not in given:
            raise OptionError(f"{flag(field)} is for a closed loop, which needs --sessions")
    duration = given.get("duration_s", Scenario.duration_s)
    warm_up = given.get("warm_up_s", duration / 5 if "duration_s" in given else Scenario.warm_up_s)
    if warm_up >= duration:
        raise OptionError(f"--warm-up {warm_up:g} is not below the duration of {duration:g} s")
    return {"warm_up_s": warm_up}
