"""From a conversation, in whichever dialect it came, to the requests that answer it."""

from dataclasses import dataclass, replace

from deployments.api.answers import Remember
from deployments.api.chat.conversation import Conversation, count_chars
from deployments.api.chat.escaping import escape_message
from deployments.api.chat.planner import ChatPlan
from deployments.api.chat.replies.transcript import Transcript
from deployments.api.errors import ApiError
from deployments.api.generation import GenerationOptions
from deployments.api.marking import mark_conversation
from deployments.api.prompts import check_prompt, new_answer, with_prompt, without_prompt
from deployments.api.served_model import ServedModel
from deployments.api.text import Answer, Detokenizer
from deployments.api.validation import check_unicode
from deployments.protocol import Request

# Agents ask for 32,000 tokens whatever the model. Their limit is cut to the room that is left, if
# that is this much or a quarter of the context. With less, they had better compact their history.
_LEAST_ROOM = 1024
_LANDMARK_CHARS = 64  # of a message, by which it is found in the prompt


@dataclass(frozen=True)
class Turn:
    """A conversation's next answer, ready to run."""

    request: Request
    conversation: Conversation
    plan: ChatPlan
    transcript: Transcript  # the first choice's parser
    options: GenerationOptions
    model: ServedModel
    remember: Remember

    def new_answer(self) -> Answer:
        hidden = (self.model.special_tokens - self.plan.visible_tokens) | self.request.stop_tokens
        detokenizer = Detokenizer(self.model.tokenizer, hidden, mid_text=bool(self.plan.prefilled))
        return new_answer(self.options, detokenizer, self.remember)

    def count_tokens(self, num_messages: int) -> int:
        """Estimate the prompt's tokens up to the end of so many messages.

        A template does not say where it has put each. So this goes back from the prompt's end by
        the size of the later ones, and then through their markup to the last one's text.
        """
        text, total, messages = self.plan.text, len(self.request.prompt), self.conversation.messages
        cut = max(0, len(text) - sum(map(count_chars, messages[num_messages:])))
        # Tools follow the system prompt in many templates, and calls follow a message's text.
        last = messages[num_messages - 1]
        if num_messages > self.conversation.num_system and "tool_calls" not in last:
            ending = last["content"].rstrip()[-_LANDMARK_CHARS:]
            if (at := text.rfind(ending, 0, cut)) >= 0:
                cut = at + len(ending)
        if 2 * cut < len(text):
            return len(self.model.encode(text[:cut], add_special_tokens=False) or ())
        return max(0, total - len(self.model.encode(text[cut:], add_special_tokens=False) or ()))


def prepare_turn(
    conversation: Conversation,
    options: GenerationOptions,
    model: ServedModel,
    request_id: str,
    streamed: bool = True,  # False lets a broken call of any length stay content.
    logprobs: int | None = None,
) -> Turn:
    limit, least_room = options.token_limit or 1, min(_LEAST_ROOM, model.max_context // 4)
    may_end_early = not (options.min_tokens or options.ignore_eos)
    salt = model.scope(options.cache_salt)
    try:
        plan = plan_chat(conversation, model, streamed, may_end_early)
        tokens = model.encode_prompt(plan.text, salt)
        prompt = check_prompt(tokens, model, "messages", min(limit, least_room))
    except ApiError as error:
        error.param = options.own_names.get(error.param, error.param)
        raise
    respelled, remember = model.answers.respell(prompt, salt)
    # The model's own tokens can be more, and must not cost the answer its room.
    needed = limit if len(prompt) + limit <= model.max_context else min(limit, least_room)
    if len(respelled) + needed <= model.max_context:
        prompt = respelled
    blank = without_prompt(options, model, request_id, plan.grammar, logprobs)
    request = with_prompt(blank, prompt, options, model, model.max_context, least_room)
    conversation = _with_tools_in_order(conversation, model)
    turn = Turn(request, conversation, plan, Transcript(plan.parser()), options, model, remember)
    marks = mark_conversation(options, conversation, turn.count_tokens)
    request = replace(request, call_marker=call_marker(plan, model), marks=marks)
    return replace(turn, request=request)


def call_marker(plan: ChatPlan, model: ServedModel) -> tuple[int, ...]:
    """Return tokens by which a replica, which has no text, can tell that an answer calls a tool."""
    tokens = (plan.call_start and model.encode(plan.call_start, add_special_tokens=False)) or ()
    # The first and the last token of a text can merge with what stands beside it.
    return tuple(tokens[1:-1][-4:] if len(tokens) > 2 else tokens)


def plan_chat(
    conversation: Conversation,
    model: ServedModel,
    streamed: bool = True,
    may_end_early: bool = False,
) -> ChatPlan:
    conversation = _with_tools_in_order(conversation, model)
    messages = [escape_message(message, model.escape) for message in conversation.messages]
    plan = model.planner.plan(replace(conversation, messages=messages), streamed, may_end_early)
    try:
        check_unicode(plan.text)  # The arguments of a call are JSON, and can hide one in an escape.
    except ValueError:
        raise ApiError("The messages hold a lone surrogate.", "messages") from None
    return plan


def _with_tools_in_order(conversation: Conversation, model: ServedModel) -> Conversation:
    if not model.sorts_tools:
        return conversation
    tools = sorted(conversation.tools, key=lambda tool: tool["function"]["name"])
    return replace(conversation, tools=tools)
