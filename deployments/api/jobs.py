"""The work that one HTTP request asks for: its choices, each run on the engine and read as text."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Literal, Protocol

from deployments.api.openai.writers import Json, Reply, Writer
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer
from deployments.api.validation import load_object
from deployments.protocol import (
    Engine,
    EngineError,
    FinishReason,
    Logprob,
    OverloadedError,
    Request,
    Start,
)

MAX_PROMPTS_IN_FLIGHT = 64  # so that one batch cannot fill every queue
_RETRY_SECONDS = (0.05, 2.0)  # the first pause and the longest

# Sends events, and is told whether they are the last.
Emit = Callable[[str, bool], Awaitable[None]]
Route = Literal["chat", "completions"]


class Observer(Protocol):
    """Keeps the API's metrics. It is called on the event loop, so no method may block."""

    def first_token(self, seconds: float) -> None:
        """A request got its first tokens, this long after it arrived."""

    def next_tokens(self, seconds_each: float, count: int) -> None:
        """`count` more tokens came together, and share the time since the ones before."""

    def finished(self, route: Route, status: int, seconds: float) -> None:
        """A request ended: with 499 if its client left, and 500 if its stream broke."""


@dataclass(frozen=True)
class Choice:
    request: Request
    answer: Answer
    writer: Writer


@dataclass(frozen=True)
class Job:
    """A request that passed every check, and the means to answer it."""

    prompts: list[list[Choice]]  # the choices of each prompt
    reply: Reply
    stream: bool


@dataclass(frozen=True)
class Endpoint:
    route: Route
    build_job: Callable[[dict[str, Any], ServedModel, str], Job]

    def prepare(self, raw: bytes, model: ServedModel, request_id: str) -> Job:
        """Parse, template, tokenise and hash, or raise `ApiError`. Too slow for the event loop."""
        return self.build_job(load_object(raw), model, request_id)


class Generation:
    """One choice's run. Call `read` until its answer has ended, and `close` whatever happens."""

    def __init__(
        self, engine: Engine, request: Request, answer: Answer, observer: Observer, arrival: float
    ) -> None:
        self.answer = answer
        self.start = Start({})  # The first `read` brings the real one.
        self._deltas = engine.generate(request)
        self._observer = observer
        self._last_time = arrival
        self._closed = False

    async def read(self) -> str:
        """Wait for the next delta and return its text, which may be empty."""
        delta = await anext(self._deltas, None)
        if delta is None:
            raise EngineError("The engine ended the answer without finishing it.")
        if delta.start:
            self.start = delta.start
        is_first = self.answer.num_tokens == 0
        if count := len(delta.tokens):
            now = perf_counter()
            seconds, self._last_time = now - self._last_time, now
            if is_first:
                self._observer.first_token(seconds)
            else:
                self._observer.next_tokens(seconds / count, count)
        text = self.answer.advance(delta)
        if self.answer.finish_reason:
            await self.close()  # Before the last write, which a slow client can hold up.
        return text

    async def close(self) -> None:
        """Abort the request if it still runs."""
        if not self._closed:
            self._closed = True
            # A client that leaves just now must not interrupt the engine's clean-up.
            await asyncio.shield(self._deltas.aclose())


class JobRunner:
    """Runs a job's choices side by side.

    Each prompt's first choice runs alone until it has a token, so the rest find it cached.
    """

    def __init__(self, job: Job, engine: Engine, observer: Observer, arrival: float) -> None:
        self._job = job
        self._engine = engine
        self._observer = observer
        self._arrival = arrival
        self._choices = [choice for choices in job.prompts for choice in choices]
        self._unfinished = len(self._choices)
        self._starts: list[Start] = []  # one for each prompt
        self._wholes: dict[str, Json] = {}  # by request id
        self._emit: Emit | None = None

    async def stream(self, emit: Emit) -> None:
        turn = asyncio.Lock()

        async def emit_in_turn(events: str, last: bool) -> None:
            async with turn:  # Or the last events could overtake some that wait for a slow client.
                await emit(events, last)

        self._emit = emit if len(self._choices) == 1 else emit_in_turn
        await self._run()

    async def whole(self) -> str:
        await self._run()
        choices = [self._wholes[choice.request.id] for choice in self._choices]
        if self._choices[0].request.logprobs is None:
            return self._job.reply.whole(choices, self._usage())
        return await asyncio.to_thread(self._job.reply.whole, choices, self._usage())

    def headers(self) -> dict[str, str]:
        """Say where the first prompt to be answered ran."""
        start = self._starts[0]
        slot = "none" if start.slot is None else str(start.slot)
        return {"x-warmslot-replica": start.replica, "x-warmslot-slot": slot}

    async def _run(self) -> None:
        room = asyncio.Semaphore(MAX_PROMPTS_IN_FLIGHT)
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for first, *others in self._job.prompts:
                    await room.acquire()
                    task = self._tasks.create_task(self._run_choice(first, None, others))
                    task.add_done_callback(lambda _: room.release())
        except ExceptionGroup as failures:  # The first failure has cancelled the other choices.
            raise failures.exceptions[0] from failures.exceptions[0].__cause__

    async def _run_choice(self, choice: Choice, lead: Start | None, others: list[Choice]) -> None:
        request = replace(choice.request, follows=lead.replica) if lead else choice.request
        # Until the engine has answered, a failure can still have its own status.
        generation, text = await self._begin(choice, request)
        try:
            if lead is None:
                lead = generation.start
                self._starts.append(lead)
            followers = [self._tasks.create_task(self._run_choice(o, lead, [])) for o in others]
            if self._emit:
                await self._stream(choice, generation, text, lead.prompt_logprobs, self._emit)
            else:
                await self._collect(choice, generation, text, lead.prompt_logprobs)
        finally:
            await generation.close()
        if followers:
            await asyncio.wait(followers)

    async def _begin(self, choice: Choice, request: Request) -> tuple[Generation, str]:
        """Read the first delta. The first prompt decides on a 429, and the rest wait for room."""
        pause, longest = _RETRY_SECONDS
        while True:
            generation = Generation(
                self._engine, request, choice.answer, self._observer, self._arrival
            )
            try:
                return generation, await generation.read()
            except BaseException as error:
                await generation.close()
                decides = choice is self._choices[0] and not self._starts
                if decides or not isinstance(error, OverloadedError):
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)

    async def _collect(
        self, choice: Choice, generation: Generation, text: str, prompt_logprobs: list[Logprob]
    ) -> None:
        while not (reason := choice.answer.finish_reason):
            text += await generation.read()
        self._wholes[choice.request.id] = await _whole(choice, prompt_logprobs, text, reason)

    async def _stream(
        self,
        choice: Choice,
        generation: Generation,
        text: str,
        prompt_logprobs: list[Logprob],
        emit: Emit,
    ) -> None:
        answer, writer = choice.answer, choice.writer
        if prompt_logprobs:  # Thousands of them would hold up every other stream.
            events = await asyncio.to_thread(writer.opening_events, prompt_logprobs)
        else:
            events = writer.opening_events(prompt_logprobs)
        events += writer.events(text, answer.take_scores())
        while not (reason := answer.finish_reason):
            await emit(events, False)
            events = writer.events(await generation.read(), answer.take_scores())
        events += writer.closing_events(reason)
        self._unfinished -= 1
        if self._unfinished:
            await emit(events, False)
        else:
            await emit(events + self._job.reply.closing_events(self._usage()), True)

    def _usage(self) -> Json:
        prompt = sum(len(choices[0].request.prompt) for choices in self._job.prompts)
        completion = sum(choice.answer.num_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in self._starts)},
        }


async def _whole(
    choice: Choice, prompt_logprobs: list[Logprob], text: str, reason: FinishReason
) -> Json:
    scores = list(choice.answer.take_scores())
    if scores or prompt_logprobs:  # Thousands of them would hold up every stream.
        return await asyncio.to_thread(choice.writer.whole, prompt_logprobs, text, scores, reason)
    return choice.writer.whole(prompt_logprobs, text, scores, reason)
