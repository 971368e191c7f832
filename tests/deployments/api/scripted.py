"""An engine that says what it is told to, and an observer that remembers."""

import asyncio
import json

from deployments.engine.interface import Delta, Start

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}}


class ScriptedEngine:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.requests = []
        self.start = Start({}, replica="r1", slot=3)
        self.started = asyncio.Event()
        self.closed = asyncio.Event()
        self.streams = []  # Kept, so that the garbage collector cannot do the API's closing.
        self.say("Hi there.")

    def say(self, text, group=1, then="stop"):
        """Emit a text or token ids, then finish for a reason, raise an error or "hang"."""
        self.tokens = self.tokenizer.encode(text).ids if isinstance(text, str) else text
        self.group, self.then = group, then

    def generate(self, request):
        self.requests.append(request)
        self.streams.append(self._run())
        return self.streams[-1]

    async def _run(self):
        self.started.set()
        try:
            for at in range(0, len(self.tokens), self.group):
                ends = at + self.group >= len(self.tokens) and self.then in ("stop", "length")
                start = self.start if at == 0 else None
                yield Delta(self.tokens[at : at + self.group], self.then if ends else None, start)
            if isinstance(self.then, Exception):
                raise self.then
            if self.then == "hang":
                await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)  # A real clean-up may wait too.
            self.closed.set()


class Recorder:
    def __init__(self):
        self.firsts, self.counts, self.outcomes = [], [], []
        self.done = asyncio.Event()

    def first_token(self, seconds):
        self.firsts.append(seconds)

    def next_tokens(self, seconds_each, count):
        self.counts.append(count)

    def finished(self, route, status, seconds):
        self.outcomes.append((route, status))
        self.done.set()


def chunks_of(response):
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


async def ask(http, path, **fields):
    """Return an answer's text, finish reason and usage, streamed or not."""
    body = BODIES[path] | {"stream_options": {"include_usage": True}} | fields
    response = await http.post(path, json=body)
    assert response.status_code == 200, response.text
    replies = chunks_of(response) if fields.get("stream") else [response.json()]
    choices = [choice for reply in replies for choice in reply["choices"]]
    text = "".join(
        c["text"] if "text" in c else c.get("message", c.get("delta")).get("content", "")
        for c in choices
    )
    return text, choices[-1]["finish_reason"], replies[-1]["usage"]
