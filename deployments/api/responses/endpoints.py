"""The work of `/v1/responses`: to make a response, and to read or delete a stored one."""

import json
import time
from collections.abc import Callable
from functools import partial

from deployments.api.admission import charge
from deployments.api.body import dump
from deployments.api.chat.conversation import Conversation, History, make_message
from deployments.api.chat_job import prepare_turn
from deployments.api.errors import ApiError
from deployments.api.jobs import Choice, Endpoint, Incoming, Job
from deployments.api.response_store import PARTS, Owner, Part
from deployments.api.responses.echo import echo
from deployments.api.responses.inputs import (
    AdditionalTools,
    HistoryItem,
    ItemReference,
    read_output,
)
from deployments.api.responses.schemas import ResponsesBody
from deployments.api.responses.tools import OfferedTool, Toolbox
from deployments.api.responses.writer import Envelope, ResponseWriter, response_of
from deployments.api.served_model import ServedModel

_BYTES_PER_STORED_BYTE = 6  # while it is parsed and templated, as for a body
# Templates drop old reasoning, so the context alone does not bound a history. Each turn stores a
# copy, and without this a few small requests could empty the store.
_STORED_BYTES_PER_TOKEN, _ALWAYS_STORED_BYTES = 32, 2**20

Stored = dict[tuple[str, Part], str]  # by the id of a response
_Wanted = dict[bytes, tuple[str, Part]]


async def read_response(name: str, salt: str, incoming: Incoming) -> str:
    key = Owner(incoming.key, salt).key(name, "response")
    if not (found := await incoming.services.responses.read([key])):
        raise _not_stored(name, None, "response_not_found")
    return found[key]


async def delete_response(name: str, salt: str, incoming: Incoming) -> str:
    owner = Owner(incoming.key, salt)
    if not await incoming.services.responses.delete([owner.key(name, part) for part in PARTS]):
        raise _not_stored(name, None, "response_not_found")
    return dump({"id": name, "object": "response", "deleted": True})


async def _prepare(incoming: Incoming) -> tuple[Callable[[], Job], int]:
    body, model, owner, wanted = await incoming.work(partial(_parse, incoming))
    found = await incoming.services.responses.read(wanted)
    stored = {wanted[key]: text for key, text in found.items()}
    incoming.ticket.body.add(_BYTES_PER_STORED_BYTE * (size := sum(map(len, found.values()))))
    return partial(_response_job, incoming, body, model, owner, stored), size


def _parse(incoming: Incoming) -> tuple[ResponsesBody, ServedModel, Owner, _Wanted]:
    """Return also the stored parts that the body refers to, by their keys."""
    data, model = incoming.read()
    incoming.selection.check_room()
    body = ResponsesBody.parse(data)
    references = (item for item in body.input if isinstance(item, ItemReference))
    parts: list[tuple[str, Part]] = [(response_of(item.id), "output") for item in references]
    if previous := body.previous_response_id:
        parts += [(previous, "history"), (previous, "output")]
    owner = Owner(incoming.key, body.cache_salt)
    return body, model, owner, {owner.key(*part): part for part in parts}


def _response_job(
    incoming: Incoming, body: ResponsesBody, model: ServedModel, owner: Owner, stored: Stored
) -> Job:
    store, name = incoming.services.responses, f"resp_{incoming.id}"
    conversation, toolbox, added = read_conversation(body, stored)
    turn = prepare_turn(conversation, body, model, incoming.id)

    is_stored = body.store and store.max_bytes > 0
    identity = {"id": name, "object": "response", "created_at": int(time.time())}
    repeated = echo(body, conversation, turn.request.sampling)
    fields = dump(identity | {"model": model.name, "store": is_stored} | repeated)
    # Instructions and `tools` do not carry over to the next turn.
    history = conversation.messages[bool(body.instructions) :]
    kept = dump([history, [tool.plain() for tool in added if tool]]) if is_stored else ""
    charge(2 * len(fields) + len(kept))
    most = max(_ALWAYS_STORED_BYTES, _STORED_BYTES_PER_TOKEN * model.max_context)

    def keep(response: str, output: str) -> None:
        parts: dict[Part, str] = {"history": kept, "response": response, "output": output}
        if is_stored:
            fitting = {owner.key(name, p): text for p, text in parts.items() if len(text) <= most}
            store.write(fitting, model.team)

    packs = not is_stored or "reasoning.encrypted_content" in body.include
    envelope = Envelope(incoming.id, fields, toolbox.targets, packs, body.is_warm_up, keep)
    answer = turn.new_answer()
    writer = ResponseWriter(turn.transcript, answer, envelope)
    return Job([[Choice(turn.request, answer, writer)]], writer, body.stream, turn)


def read_conversation(
    body: ResponsesBody, stored: Stored
) -> tuple[Conversation, Toolbox, list[OfferedTool]]:
    """Return also all the tools, and those among them that items have added."""
    history, added = _history(body, stored)
    system = [make_message("system", body.instructions)] if body.instructions else []
    if not (messages := system + history.messages()):
        raise ApiError("There is nothing to answer.", "input")
    toolbox = Toolbox(body.tools + added)
    conversation = Conversation(
        messages,
        toolbox.functions,
        toolbox.choice(body.tool_choice),
        body.parallel_tool_calls,
        body.constraint(),
        body.reasoning.effort,
        body.chat_template_kwargs,
        places=[-1] * len(system) + history.places,
    )
    return conversation, toolbox, added


def _history(body: ResponsesBody, stored: Stored) -> tuple[History, list[OfferedTool]]:
    outputs = {name: read_output(text) for (name, part), text in stored.items() if part == "output"}
    history, added = History(), list[OfferedTool]()
    if previous := body.previous_response_id:
        if previous not in outputs or (previous, "history") not in stored:
            raise _not_stored(previous, "previous_response_id", "previous_response_not_found")
        messages, tools = json.loads(stored[previous, "history"])
        history, added = History(messages), AdditionalTools.parse({"tools": tools}).tools
        for _, earlier in outputs[previous]:
            earlier.add_to(history)
    unused: dict[str, HistoryItem] = dict(pair for output in outputs.values() for pair in output)
    for at, item in enumerate(body.input):
        history.place = at
        if isinstance(item, ItemReference):
            # Each counts once, or a small body could stand for any amount of text.
            if not (meant := unused.pop(item.id, None)):
                raise _not_stored(item.id, f"input[{at}].id", "item_not_found")
            meant.add_to(history)
        elif isinstance(item, AdditionalTools):
            added += item.tools
        elif item:
            item.add_to(history)
    return history, added


def _not_stored(name: str, param: str | None, code: str) -> ApiError:
    causes = "It was not stored, has been deleted or forgotten, or has another key or cache_salt."
    return ApiError(f"{name[:200]!r} was not found. {causes}", param, status=404, code=code)


RESPONSES = Endpoint("responses", _prepare)
