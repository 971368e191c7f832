"""From OpenAI's `reasoning_effort` to the variables that a chat template reads."""

import re
from collections.abc import Callable
from typing import Any, Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_LEVELS: tuple[Effort, ...] = get_args(Effort)
_SWITCHES = ("enable_thinking", "thinking")  # what templates call the choice to think at all
_WORDS_FOR_NONE = ("none", "no_think", "minimal")


def effort_variables(
    effort: Effort, source: str, accepts: Callable[[dict[str, Any]], bool]
) -> dict[str, Any]:
    """`source` is the template, and `accepts` says whether it renders with some variables."""
    switches = dict.fromkeys(_SWITCHES, effort != "none")
    if effort == "none":
        # Some templates print any word that they get, so give only one that the model knows.
        words = [word for word in _WORDS_FOR_NONE if re.search(f"[\"']{word}[\"']", source)]
        words.append("low")
    else:  # The nearest level that the template takes. Of two, the higher.
        place = _LEVELS.index(effort)
        words = sorted(_LEVELS[:0:-1], key=lambda level: abs(_LEVELS.index(level) - place))
    options = (switches | {"reasoning_effort": word} for word in words)
    return next(filter(accepts, options), switches)
