"""An engine that says what it is told to, and an observer that remembers."""

import asyncio
import json
import math
from dataclasses import replace

from deployments.api.backends import Backend, Replicas
from deployments.api.jobs import Services
from deployments.protocol import Delta, Logprob, PackedLogprobs, Start

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def score(token, alternatives):
    """A token's log-probability tells its id. The second alternative is impossible."""
    return Logprob(-token / 1000, [(100, -0.001), (101, -math.inf)][:alternatives])


class ScriptedEngine:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.requests = []
        self.running = 0
        self.start = Start({}, replica="r1", slot=3)
        self.started = asyncio.Event()
        self.hung = asyncio.Event()
        self.closed = asyncio.Event()
        self.streams = []  # Kept, so that the garbage collector cannot do the API's closing.
        self.say("Hi there.")

    def say(self, text, group=1, then="stop"):
        """Emit a text or token ids, then finish for a reason, raise an error or "hang"."""
        self.tokens = self.tokenizer.encode(text).ids if isinstance(text, str) else text
        self.group, self.then = group, then

    def generate(self, request):
        prompt = self.requests[-1].prompt if request.follows else None  # Choices share theirs.
        prompt = prompt if prompt == list(request.prompt) else list(request.prompt)
        self.requests.append(replace(request, prompt=prompt))
        self.streams.append(self._run(request))
        return self.streams[-1]

    async def _run(self, request):
        self.running += 1
        self.started.set()
        try:
            for at in range(0, len(self.tokens), self.group):
                ends = at + self.group >= len(self.tokens) and self.then in ("stop", "length")
                delta = Delta(self.tokens[at : at + self.group], self.then if ends else None)
                if request.logprobs is not None:
                    delta.logprobs = [score(token, request.logprobs) for token in delta.tokens]
                if at == 0:
                    scored = request.prompt[1:] if request.prompt_logprobs else []
                    scores = [score(token, request.logprobs) for token in scored]
                    delta.start = replace(self.start, prompt_logprobs=PackedLogprobs(scores))
                yield delta
                await asyncio.sleep(0)  # Lets other choices in between.
            if isinstance(self.then, Exception):
                raise self.then
            if self.then == "hang":
                self.hung.set()
                await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)  # A real clean-up may wait too.
            self.running -= 1
            self.closed.set()


class Recorder:
    def __init__(self):
        self.firsts, self.counts, self.outcomes = [], [], []
        self.done = asyncio.Event()

    def first_token(self, seconds):
        self.firsts.append(seconds)

    def next_tokens(self, seconds_each, count):
        self.counts.append(count)

    def finished(self, outcome):
        self.outcomes.append((outcome.route, outcome.status))
        self.done.set()


def serving(engine, model, observer, replicas=None, **shared):
    backend = Backend(engine, model, observer, replicas or Replicas())
    return Services([backend], observer.finished, **shared)


def with_backend(services, **changes):
    return replace(services, backends=[replace(services.backends[0], **changes)])


def chunks_of(response):
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


async def choices_of(http, path, **fields):
    """Return, by index, a whole reply's choice or a stream's pieces of it; and the usage."""
    body = BODIES[path] | {"stream_options": {"include_usage": True}} | fields
    response = await http.post(path, json=body)
    assert response.status_code == 200, response.text
    replies = chunks_of(response) if fields.get("stream") else [response.json()]
    choices = {}
    for reply in replies:
        for choice in reply["choices"]:
            choices.setdefault(choice["index"], []).append(choice)
    return choices, replies[-1]["usage"]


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
