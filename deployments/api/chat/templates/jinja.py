"""Runs one chat template, as it is, through transformers."""

import inspect
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from deployments.api.errors import ApiError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]
Tool = dict[str, Any]
Variables = dict[str, Any]

# What transformers passes on to its renderer, beside the arguments of `apply_chat_template`.
_RENDERER_NAMES = {"self", "messages", "conversations", "return_assistant_tokens_mask"}


def template_source(templater: "PreTrainedTokenizerBase", with_tools: bool) -> str:
    source = templater.chat_template or ""
    if isinstance(source, dict):
        source = (with_tools and source.get("tool_use")) or source.get("default", "")
    return str(source)


class Jinja:
    def __init__(self, templater: "PreTrainedTokenizerBase", source: str) -> None:
        self._templater = templater
        self.source = source
        arguments = inspect.signature(templater.apply_chat_template).parameters
        self._reserved = {*arguments, *_RENDERER_NAMES}

    def check(self, variables: Variables) -> None:
        """Refuse a request that cannot be rendered whatever its messages are."""
        if not self.source:
            raise ApiError("The model has no chat template. Use /v1/completions.", "messages")
        if taken := sorted(self._reserved.intersection(variables)):
            raise ApiError(
                f"{taken[0]!r} is not a variable that can be set.", "chat_template_kwargs"
            )

    def render(self, messages: list[Message], variables: Variables, prompt: bool = True) -> str:
        """With `prompt`, go on to where the assistant's answer begins."""
        try:
            text = self._templater.apply_chat_template(
                messages,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=prompt,
                **variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"The model's chat template failed: {str(error)[:300]}"
            raise ApiError(problem, "messages") from None
        return str(text)

    def try_render(self, messages: list[Message], variables: Variables, prompt: bool = True) -> str:
        """Return "" if the template refuses."""
        with suppress(ApiError):
            return self.render(messages, variables, prompt)
        return ""
