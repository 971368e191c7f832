"""The work of `/v1/messages` and of its `count_tokens`."""

from typing import Any

from deployments.api.anthropic.schemas import CountTokensBody, MessagesBody
from deployments.api.anthropic.writer import MessageWriter
from deployments.api.body import dump
from deployments.api.chat_job import plan_chat, prepare_turn
from deployments.api.jobs import Choice, Endpoint, Job
from deployments.api.served_model import ServedModel
from deployments.api.tokenizing import encode_or_refuse


def count_tokens(data: dict[str, Any], model: ServedModel) -> str:
    body = CountTokensBody.parse(data)
    text = plan_chat(body.conversation(), model).text
    return dump({"input_tokens": len(encode_or_refuse(text, model, "messages"))})


def _message_job(data: dict[str, Any], model: ServedModel, request_id: str) -> Job:
    body = MessagesBody.parse(data)
    turn = prepare_turn(body.conversation(), body, model, request_id)
    answer = turn.new_answer()
    writer = MessageWriter(turn.transcript, answer, request_id, model.name, body.shows_thinking)
    return Job([[Choice(turn.request, answer, writer)]], writer, body.stream, turn)


MESSAGES = Endpoint.of("messages", _message_job)
