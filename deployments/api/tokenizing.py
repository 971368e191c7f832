"""The tokenizer's routes, as vLLM has them."""

from typing import Any

from pydantic import Field

from deployments.api.body import dump
from deployments.api.chat_job import plan_chat
from deployments.api.errors import ApiError
from deployments.api.openai.messages import ChatFields
from deployments.api.prompts import check_tokens
from deployments.api.served_model import ServedModel
from deployments.api.validation import Schema, Text


class TokenizeBody(Schema):
    model: str | None = None
    return_token_strs: bool = False


class TokenizePromptBody(TokenizeBody):
    prompt: Text
    add_special_tokens: bool = True


class TokenizeChatBody(ChatFields, TokenizeBody):
    add_special_tokens: bool = False


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: list[int] = Field(fail_fast=True)


def tokenize(data: dict[str, Any], model: ServedModel) -> str:
    is_chat = data.get("messages") is not None
    body = TokenizeChatBody.parse(data) if is_chat else TokenizePromptBody.parse(data)
    if isinstance(body, ChatFields):
        text, param = plan_chat(body.conversation(), model).text, "messages"
    else:
        text, param = body.prompt, "prompt"
    tokens = encode_or_refuse(text, model, param, body.add_special_tokens)
    names = list(map(model.tokenizer.id_to_token, tokens)) if body.return_token_strs else None
    counts = {"count": len(tokens), "max_model_len": model.max_context}
    return dump({**counts, "tokens": tokens, "token_strs": names})


def encode_or_refuse(
    text: str, model: ServedModel, param: str, add_special_tokens: bool = False
) -> list[int]:
    """Tokenise a text, which may be longer than the context."""
    tokens = model.encode(text, add_special_tokens, model.max_tokenized)
    if tokens is None or len(tokens) > model.max_tokenized:
        limit = f"{model.max_tokenized} tokens, or more than 8 characters for each of those"
        raise ApiError(f"The text has more than {limit}.", param)
    return tokens


def detokenize(data: dict[str, Any], model: ServedModel) -> str:
    body = DetokenizeBody.parse(data)
    if len(body.tokens) > model.max_tokenized:
        raise ApiError(f"There are more than {model.max_tokenized} tokens.", "tokens")
    check_tokens(body.tokens, model, "tokens")
    # Unlike `decode`, the batch call releases the GIL, so streams flow meanwhile.
    [text] = model.tokenizer.decode_batch([body.tokens], skip_special_tokens=False)
    return dump({"prompt": text})
