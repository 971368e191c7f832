"""The start of a conversation's next prompt, where the template will write its history anew.

Many templates leave out earlier reasoning once the user speaks again. All that follows the first
such reasoning must then be computed again, and a replica can do that while the user reads.
"""

from dataclasses import replace

from cache.hashing import count_shared
from deployments.api.chat.conversation import Conversation, make_message
from deployments.api.chat.escaping import new_mark
from deployments.api.chat.templates.jinja import Message
from deployments.api.chat_job import plan_chat
from deployments.api.prompts import check_prompt
from deployments.api.served_model import ServedModel
from deployments.protocol import Request


def request_ahead(
    conversation: Conversation, last_text: str, answer: Message, last: Request, model: ServedModel
) -> Request | None:
    """Return the request that computes the next prompt, up to the user's new words."""
    words = new_mark()
    messages = [*conversation.messages, answer, make_message("user", words)]
    following = replace(conversation, messages=messages, tool_choice=None, response_format=None)
    text = plan_chat(following, model).text.partition(words)[0]
    reasoning = answer.get("reasoning_content", "").strip()
    if text.startswith(last_text) and text.find(reasoning, len(last_text)) >= 0:
        return None  # The template has kept everything this time.
    tokens = check_prompt(model.encode_prompt(text, last.salt), model, "messages")
    prompt, _ = model.answers.respell(tokens, last.salt)
    hashes = model.hash_prompt(prompt[:-1], last.salt)  # The last token may merge with the words.
    if len(prompt) >= model.max_context or count_shared(hashes, last.hashes) == len(hashes):
        return None
    prompt = prompt[: len(hashes) * model.hasher.block_size + 1]
    model.hasher.extend(hashes, prompt, last.salt)
    marks = tuple(mark for mark in last.marks if mark.num_tokens is None)
    ahead = Request(f"{last.id}-ahead", prompt, hashes, 1, salt=last.salt, marks=marks)
    return replace(ahead, adapter=last.adapter, team=last.team)
