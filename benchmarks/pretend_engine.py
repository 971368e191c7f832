"""Importing this makes the torch engine only pretend to compute, at a GPU's pace.

Give a server `logits_processors=pretend_engine:nothing`, with this file on its path. Its scheduler,
cache and tiers stay real. It imports nothing of the benchmarks, and works in the first release too.
"""

import inspect
import random
import threading
import time
from importlib import import_module
from pathlib import Path
from typing import Any

# A step takes these seconds: 100 ms with 512 answers, and 50,000 tokens of prompts a second.
BASE_S, ANSWER_TOKEN_S, PROMPT_TOKEN_S = 0.01, 0.000175, 0.00002
STEP_LOOP = "step-loop"  # the name that the kernel then has for the engine's thread

try:
    _engine = import_module("deployments.engines.torch_engine.engine")
except ModuleNotFoundError:
    _engine = import_module("deployments.engine.torch_engine.engine")
_start = _engine.TorchEngine.__init__
_named = threading.local()


def nothing(request: object) -> None:
    return None


def _run(runner: object, step: Any) -> list[Any]:
    if not vars(_named):
        _named.length = Path("/proc/thread-self/comm").write_text(STEP_LOOP)
    num_prompt = sum(len(span.tokens) for span in step.spans if len(span.tokens) > 1)
    time.sleep(BASE_S + ANSWER_TOKEN_S * len(step.spans) + PROMPT_TOKEN_S * num_prompt)
    words = random.choices(range(1000, 40_000), k=len(step.spans))
    return [_engine.Result([w] * span.samples) for w, span in zip(words, step.spans, strict=True)]


def _start_without_processors(*args: object) -> None:
    """A request would pay for `nothing`, which is only there to have this file imported."""
    _start(**inspect.signature(_start).bind(*args).arguments | {"custom": ()})


_engine.ModelRunner.run = _run
_engine.TorchEngine.__init__ = _start_without_processors
