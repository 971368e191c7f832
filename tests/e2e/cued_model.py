"""A tiny model with Qwen3.5's template that answers by cue, for clients that send no seed."""

import json
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.server import serve_run
from tests.e2e.scripted_replies import VARIABLE, Script
from tests.families import REASONING, reply_tokens, save_family, written
from tests.resources import ROOT
from tests.tiny_models import build_tiny_model

KEY = "made-up-key"


@cache
def _tokenizer():
    return Tokenizer.from_file(f"{os.environ[VARIABLE]}/tokenizer.json")


class Cued(Script):
    """Gives the reply whose cue stands last in the prompt."""

    def __init__(self, request):
        replies = json.loads(Path(os.environ[VARIABLE], "cues.json").read_text())
        prompt = _tokenizer().decode(request.prompt)
        self._tokens = replies[max(replies, key=prompt.rfind)]


@contextmanager
def serve_cued(folder, model_dir, build=build_tiny_model, **settings):
    """Yield a server whose `teach` takes, by cue, an answer or else a call's name and arguments."""
    tokenizer = save_family(folder, model_dir, "Qwen3.5")
    stops = [tokenizer.eos_token_id]
    build(folder, vocab_size=len(tokenizer), eos_token_id=stops, max_position_embeddings=65_536)

    def tokens(reply):
        said = (reply, []) if isinstance(reply, str) else ("", [reply])
        return reply_tokens(tokenizer, stops, written(tokenizer, *said, REASONING))

    def teach(replies):
        (folder / "cues.json").write_text(json.dumps({c: tokens(r) for c, r in replies.items()}))

    env = {VARIABLE: str(folder), "PYTHONPATH": str(ROOT), "WARMSLOT_API_KEY": KEY}
    settings |= {"served_model_name": "tiny", "logits_processors": f"{__name__}:Cued"}
    with serve_run(env, model=folder, **settings) as server:
        server.teach = teach
        server.http.headers["x-api-key"] = KEY
        yield server
