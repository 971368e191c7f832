"""Logits processors that make a model say the tokens in `$WARMSLOT_TEST_SCRIPTS/<seed>.json`."""

import json
import os
from pathlib import Path

VARIABLE = "WARMSLOT_TEST_SCRIPTS"


def tokens_for(seed):
    file = Path(os.environ[VARIABLE]) / f"{seed}.json"
    return json.loads(file.read_text()) if file.exists() else []


class Script:
    def __init__(self, request):
        self._tokens = tokens_for(request.sampling.seed)

    def apply(self, logits):
        logits[self._tokens[:1]] += 1000
        return logits

    def advance(self, token):
        del self._tokens[:1]
