"""Says what we understand of a model's chats, for the banner and for `warmslot check`."""

from deployments.api.chat.planner import ChatPlanner


def chat_facts(planner: ChatPlanner) -> dict[str, str]:
    template, verdict = planner.template, planner.verdict
    if not template.exists:
        return {"chat": "no template"}
    calls, span = _one_line(template.form.calls.example()), template.form.reasoning
    reasoning = _one_line(f"{span.open}…{span.close}") if span else "none"
    if planner.declared:
        calls = "by the response template" if planner.declared.has_calls else "not understood"
        reasoning = "by the response template" if planner.declared.has_reasoning else "none"
    elif not template.knows_tools:
        calls += " (the template knows no tools, so we describe them)"
    elif not verdict.tool_calls:
        calls = "not understood"
    return {"tool calls": calls, "reasoning": reasoning}


def chat_warnings(planner: ChatPlanner) -> list[str]:
    template, verdict = planner.template, planner.verdict
    if not template.exists:
        return ["the model has no chat template, so only completions work: set chat_template"]
    warnings = []
    if template.knows_tools and not verdict.tool_calls:
        warnings.append(
            "the chat template's tool calls are not understood, so a call may come back as text: "
            "set chat_template or response_template"
        )
    if template.form.reasoning and not verdict.reasoning:
        warnings.append("the model's reasoning is not understood, so it may come back as content")
    if not verdict.append_only:
        warnings.append(
            "the chat template refuses or rewrites the history of a tool loop, "
            "so agents' turns will miss the cache"
        )
    return warnings


def _one_line(markup: str) -> str:
    return " ".join(markup.replace("\n", "").split())
