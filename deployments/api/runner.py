"""Runs a job's choices on the engine, side by side, and reads them as text."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

from deployments.api.admission import Ticket, prompt_logprob_bytes
from deployments.api.backends import Backend, Observer
from deployments.api.jobs import Choice, Job, Services, Usage
from deployments.api.text import Answer
from deployments.protocol import Delta, Engine, EngineError, OverloadedError, Request, Start

# What one request runs at once, so that it cannot fill every queue.
MAX_PROMPTS_IN_FLIGHT = 64
_MAX_CHOICES_IN_FLIGHT = 128
_MAX_TOKENS_IN_FLIGHT = 2**21  # For each choice, its engine has a copy of the prompt.

_RETRY_SECONDS = (0.05, 2.0)  # the first pause and the longest
_LEAST_BYTES_PER_LOGPROB = 16

# Sends the pieces of some events, and is told whether they are the last.
Emit = Callable[[list[str], bool], Awaitable[None]]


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
        self._num_tapped = 0
        self._failure: Exception | None = None

    async def read(self) -> str:
        """Wait for the next delta and return its text, which may be empty."""
        delta = await anext(self._deltas, None)
        if delta is None:
            raise EngineError("The engine ended the answer without finishing it.")
        if self._failure:
            raise self._failure
        if delta.start:
            self.start = delta.start
        if self._num_tapped:
            delta, self._num_tapped = replace(delta, tokens=delta.tokens[self._num_tapped :]), 0
        text = "" if self.answer.finish_reason else self._advance(delta)
        if self.answer.finish_reason:
            await self.close()  # Before the last write, which a slow client can hold up.
        return text

    def tap(self, take: Callable[[str], None], tokens: list[int]) -> bool:
        """A `Tap`, once it is given what will `take` the text. `read` raises what that raises."""
        self._num_tapped += len(tokens)
        try:
            take(self._advance(Delta(tokens)))
        except Exception as error:
            self._failure = error
        return not (self._failure or self.answer.finish_reason)

    def _advance(self, delta: Delta) -> str:
        if count := len(delta.tokens):
            now = perf_counter()
            seconds, self._last_time = now - self._last_time, now
            if self.answer.num_tokens:
                self._observer.next_tokens(seconds / count, count)
            else:
                self._observer.first_token(seconds)
        return self.answer.advance(delta)

    async def close(self) -> None:
        """Abort the request if it still runs."""
        if not self._closed:
            self._closed = True
            # A client that leaves just now must not interrupt the engine's clean-up.
            await asyncio.shield(self._deltas.aclose())


class JobRunner:
    """Each prompt's first choice runs alone until it has a token, so the rest find it cached.

    Deltas are read as soon as they come, even if the client is slow, and become JSON. So all that
    waits for the client is in one place, where it counts against the budget.
    """

    def __init__(
        self, job: Job, backend: Backend, services: Services, ticket: Ticket, arrival: float
    ) -> None:
        self._job, self._backend, self._services = job, backend, services
        self._ticket, self._arrival = ticket, arrival
        self._choices = [choice for choices in job.prompts for choice in choices]
        # A choice, the replica that has its prompt if that has run, and the choices that follow it.
        self._ready: asyncio.LifoQueue[tuple[Choice, str | None, list[Choice]]] = (
            asyncio.LifoQueue()
        )
        self._place: dict[str, str] = {}  # where the first prompt to be answered ran
        self._start = Start({})  # of the last prompt that has begun
        self._num_prompt = self._num_cached = self._num_written = 0  # tokens
        self._num_unfinished = len(self._choices)
        self._wholes: dict[str, list[str]] = {}  # by request id
        self._unsent: list[str] = []
        self._unsent_bytes = 0
        self._has_news = asyncio.Event()
        self._has_begun = False  # Until then, a failure can have its own status.
        self._last_event = arrival

    @property
    def headers(self) -> dict[str, str]:
        return {**self._place, **self._job.followup.headers}

    async def whole(self) -> list[str]:
        self._ticket.reply.check(sum(map(_least_reply_bytes, self._choices)))
        await self._run()
        choices = [self._wholes[choice.request.id] for choice in self._choices]
        return self._job.reply.body(choices, self._usage())

    async def stream(self, emit: Emit, emit_at_once: Callable[[str], bool]) -> None:
        """`emit_at_once` sends events if it can without waiting, and says whether it has."""
        self._emit_at_once = emit_at_once
        running = asyncio.create_task(self._run())
        running.add_done_callback(lambda _: self._has_news.set())
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            while True:
                await self._has_news.wait()
                self._has_news.clear()
                pieces, size, has_ended = self._unsent, self._unsent_bytes, running.done()
                self._unsent, self._unsent_bytes = [], 0
                if not self._num_unfinished:
                    return await emit(pieces + self._job.reply.last_events(self._usage()), True)
                if self._has_begun:
                    await emit(pieces, False)
                if has_ended:
                    return running.result()
                self._ticket.reply.add(-size)
        finally:
            running.cancel()
            keeping_alive.cancel()
            await asyncio.gather(running, keeping_alive, return_exceptions=True)

    async def _keep_alive(self) -> None:
        """Clients and proxies give up on a silent stream, and a queue or a prefill can be long."""
        seconds = self._services.deadlines.keep_alive_s
        while True:
            await asyncio.sleep(max(0.0, self._last_event + seconds - perf_counter()))
            if perf_counter() - self._last_event >= seconds:
                if start := self._backend.replicas.find_place(self._choices[0].request.id):
                    self._note_place(start)
                self._begin_stream()
                self._queue(self._job.reply.keep_alive(), 0)

    def _begin_stream(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._queue(self._job.reply.first_events(self._usage()), 0)

    async def _run(self) -> None:
        budget = self._ticket.budget
        self._job.followup.begin()
        for first, *others in reversed(self._job.prompts):
            self._ready.put_nowait((first, None, others))
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in self._choices:
                    choice, follows, others = await self._ready.get()
                    most = MAX_PROMPTS_IN_FLIGHT if follows is None else _MAX_CHOICES_IN_FLIGHT
                    most = min(most, _MAX_TOKENS_IN_FLIGHT // len(choice.request.prompt))
                    await budget.begin_choice(self._ticket, most)
                    task = tasks.create_task(self._run_choice(choice, follows, others))
                    task.add_done_callback(lambda _: budget.end_choice(self._ticket))
                    await asyncio.sleep(0)  # Other streams go on between two starts.
        except ExceptionGroup as failures:  # The first failure has cancelled the other choices.
            raise failures.exceptions[0] from failures.exceptions[0].__cause__

    async def _run_choice(self, choice: Choice, follows: str | None, others: list[Choice]) -> None:
        answer, writer = choice.answer, choice.writer
        generation, text = await self._begin(choice, replace(choice.request, follows=follows))
        try:
            if follows is None:
                await self._lead(choice, generation.start, others)
            if self._job.stream:
                self._begin_stream()
                self._queue(writer.opening_events(), 0)  # Its long pieces are already counted.
            take = partial(self._take, choice)
            tap = partial(generation.tap, take)
            while True:
                take(text)
                if reason := answer.finish_reason:
                    break
                self._backend.replicas.tap(choice.request.id, tap)  # anew after a failover
                text = await generation.read()
            if self._job.stream:
                self._queue([writer.closing_events(reason)], 0)
            else:
                self._wholes[choice.request.id] = writer.whole(reason)
        finally:
            if choice is self._choices[0]:
                self._job.followup.end(generation.start, answer)
            await generation.close()
        self._num_unfinished -= 1

    def _take(self, choice: Choice, text: str) -> None:
        scores = choice.answer.take_scores()
        if not self._job.stream:
            self._ticket.reply.add(choice.writer.keep(text, scores))
        elif events := choice.writer.events(text, scores):
            if self._has_news.is_set() or not self._emit_at_once(events):
                self._queue([events], len(events))
            else:
                self._last_event = perf_counter()

    async def _begin(self, choice: Choice, request: Request) -> tuple[Generation, str]:
        """Read the first delta. The first prompt decides on a 429, and the rest wait for room."""
        pause, longest = _RETRY_SECONDS
        engine, observer = self._backend.engine, self._backend.observer
        while True:
            generation = Generation(engine, request, choice.answer, observer, self._arrival)
            try:
                return generation, await generation.read()
            except BaseException as error:
                await generation.close()
                decides = choice is self._choices[0] and not self._num_prompt
                if decides or not isinstance(error, OverloadedError):
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, longest)

    async def _lead(self, choice: Choice, start: Start, others: list[Choice]) -> None:
        """Take what a prompt's first choice has learned, and let the other choices follow it."""
        if size := prompt_logprob_bytes(choice.request):
            rows, ticket = start.prompt_logprobs or (), self._ticket
            score = partial(choice.writer.score_prompt, rows, ticket.reply.add)
            await self._services.workers.run(ticket, size, score)
            ticket.prompts.add(-size)
        self._start, self._ticket.is_answering = start, True
        self._note_place(start)
        length, block_size = len(choice.request.prompt), self._backend.model.hasher.block_size
        reusable = (length - 1) // block_size * block_size  # The last token is always computed.
        self._num_prompt += length
        self._num_cached += start.cached_tokens
        self._num_written += max(0, reusable - start.cached_tokens)
        for other in reversed(others):
            self._ready.put_nowait((other, start.replica, []))

    def _note_place(self, start: Start) -> None:
        slot = "none" if start.slot is None else str(start.slot)
        self._place = self._place or {
            "x-warmslot-replica": start.replica,
            "x-warmslot-slot": slot,
        }

    def _queue(self, pieces: list[str], size: int) -> None:
        self._ticket.reply.add(size)
        self._unsent += pieces
        self._unsent_bytes += size
        self._has_news.set()
        if any(pieces):
            self._last_event = perf_counter()

    def _usage(self) -> Usage:
        output = sum(choice.answer.num_tokens for choice in self._choices)
        comparison = self._job.followup.compare(self._start)
        return Usage(self._num_prompt, self._num_cached, self._num_written, output, comparison)


def _least_reply_bytes(choice: Choice) -> int:
    """Return what the log-probabilities of the tokens that a choice must generate will take."""
    request = choice.request
    num_tokens = request.sampling.min_tokens if request.stop_tokens else request.max_tokens
    num_values = 0 if request.logprobs is None else num_tokens * (request.logprobs + 1)
    return num_values * _LEAST_BYTES_PER_LOGPROB
