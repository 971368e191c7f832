"""All the choices of one request, run side by side."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from deployments.api.generation import Choice, Generation
from deployments.api.observer import Observer
from deployments.api.openai.endpoints import Job
from deployments.api.openai.replies import Json
from deployments.protocol import (
    Engine,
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


class Choices:
    """Each prompt's first choice runs alone until it has a token, so the rest find it cached."""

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
