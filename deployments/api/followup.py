"""What a conversation's turn means for the turns before and after it.

Before it runs, it is compared with its predecessor. Afterwards it is remembered, what it lost is
counted, and the start of the next prompt may be computed ahead.
"""

import asyncio
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

from deployments.api.admission import Ticket, charge
from deployments.api.ahead import request_ahead
from deployments.api.chat.conversation import Conversation, make_message
from deployments.api.chat_job import Turn
from deployments.api.errors import ApiError
from deployments.api.jobs import Followup, Incoming, Job
from deployments.api.rewrites.detector import Asked, Link
from deployments.api.rewrites.diagnostics import Comparison
from deployments.api.rewrites.outline import Answered, Outline
from deployments.api.text import Answer
from deployments.protocol import EngineError, Rewritten, Start
from router.slot_choice import FORGIVEN_TOKENS

_BYTES_PER_CHAR = 6  # of a prompt, while it is templated
_CLOSING_TOKENS = 12  # about what a template writes between a message and the answer to it

_tasks: set[asyncio.Task[None]] = set()  # The event loop would not keep them alive.


def with_followup(job: Job, incoming: Incoming) -> Job:
    """Call this on a worker thread. The job that it returns no longer holds the turn's text."""
    if not job.turn:
        return job
    followup = _TurnFollowup(job.turn, incoming)
    [(first, *others)] = job.prompts
    if followup.rewritten:
        first = replace(first, request=replace(first.request, rewritten=followup.rewritten))
    return replace(job, prompts=[[first, *others]], turn=None, followup=followup)


class _TurnFollowup(Followup):
    def __init__(self, turn: Turn, incoming: Incoming) -> None:
        options, conversation, model = turn.options, turn.conversation, turn.model
        self._services, self._backend = incoming.services, incoming.selection.backend
        self._request, self._transcript = turn.request, turn.transcript
        session = options.prompt_cache_key or incoming.client.session
        self._client = incoming.client._replace(session=session)
        self._compared_id = options.compared_id and _request_id_in(options.compared_id)
        text = model.unescape(turn.plan.text.removesuffix(turn.plan.prefilled))
        prompt = incoming.id, conversation, text, len(turn.request.prompt)
        asked = Asked(*prompt, session, turn.request.salt, incoming.key, self._compared_id)
        self._finding = finding = self._backend.detector.examine(asked)
        link, named = finding.predecessor, finding.compared
        self._num_comparable = _count_reusable(named, finding.outline, turn) if named else 0
        self._superseded = None if options.is_warm_up else finding.superseded
        self.rewritten = None
        if link and (found := link.rewrite):
            where = (
                conversation.number_of(found.index),
                _count_reusable(link, finding.outline, turn),
            )
            self.rewritten = Rewritten(found.part, found.change, *where)
            self.headers = {"x-warmslot-rewritten": self.rewritten.place}
        self._kept: tuple[Conversation, str] | None = None  # for computing ahead
        rewrites_history = model.prefills_ahead and not model.planner.verdict.keeps_earlier_turns
        if rewrites_history and not (conversation.prefill or options.is_warm_up):
            charge(2 * len(text))
            self._kept = conversation, turn.plan.text

    def begin(self) -> None:
        if old := self._superseded:
            self._backend.replicas.end_lease(old.answered.replica, old.request_id)

    def compare(self, start: Start) -> Comparison | None:
        if not (named := self._finding.compared):
            return Comparison() if self._compared_id else None
        difference, num_missed = named.difference, self._num_comparable - start.cached_tokens
        if difference and difference.index == len(self._finding.outline.messages):
            difference = None  # It only goes back, to have an answer again.
        unavoidable = start.missed.get("partial", 0) + self._backend.model.hasher.block_size
        if not difference and num_missed <= unavoidable + FORGIVEN_TOKENS:
            num_missed = 0
        is_compacted = self._finding.superseded is named.earlier
        return Comparison(True, difference, is_compacted, self._num_comparable, max(0, num_missed))

    def end(self, start: Start, answer: Answer) -> None:
        backend, said = self._backend, self._transcript
        digest = self._finding.outliner.of_answer(said.content, said.call_ids)
        kinds = bool(said.reasoning), said.has_tool_calls
        answered = Answered(start.replica, digest, answer.num_tokens, *kinds)
        backend.detector.remember(self._finding, answered)
        if self.rewritten:
            backend.rewrites.count(self._client, self.rewritten, start.missed.get("rewritten", 0))
        user_is_next = answer.finish_reason and not said.has_tool_calls
        if self._kept and user_is_next and backend.replicas.is_quiet(start.replica):
            _tasks.add(task := asyncio.create_task(self._prefill_ahead(*self._kept, start.replica)))
            task.add_done_callback(_tasks.discard)

    async def _prefill_ahead(self, conversation: Conversation, text: str, replica_id: str) -> None:
        services, backend, said = self._services, self._backend, self._transcript
        answer = make_message("assistant", said.content, reasoning=said.reasoning or None)
        work = partial(request_ahead, conversation, text, answer, self._request, backend.model)
        # Nobody waits for this, so a full context or a want of memory only ends it.
        with (
            suppress(ApiError, EngineError),
            Ticket(services.budget) as ticket,
        ):
            ticket.body.add(_BYTES_PER_CHAR * len(text))
            if request := await services.workers.run(ticket, len(text), work):
                await backend.replicas.prefill_ahead(replica_id, request, self._request.id)


def _request_id_in(reply_id: str) -> str:
    """Each dialect puts its own word before a request's id."""
    return re.sub(r"\A(msg_|resp_|chatcmpl-)", "", reply_id[:64]) or reply_id


def _count_reusable(link: Link, later: Outline, turn: Turn) -> int:
    """Estimate how much of the prompt would be cached if it had only grown."""
    earlier = link.earlier
    num_before = earlier.num_tokens + earlier.answered.num_tokens * link.repeats_answer
    if not link.difference:
        return min(num_before, later.num_tokens)
    # What follows the last message that is not new would have been computed anyway.
    known = set(earlier.messages)
    stop = max((n for n, digest in enumerate(later.messages, 1) if digest in known), default=0)
    stop = max(stop, later.last_answer + link.repeats_answer)
    num_known = turn.count_tokens(turn.conversation.num_system + stop) + _CLOSING_TOKENS
    return min(num_before, num_known, later.num_tokens)
