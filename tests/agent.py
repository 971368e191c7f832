"""An agent's tool loop, played against any server whose model can be told what to say."""

import json

from tests.families import (
    CALLS,
    REASONING,
    START,
    TOOLS,
    expressible,
    may_think,
    reply_tokens,
    written,
)

ANSWER = "Saved, and it rains in Bodø."


def script(tokenizer, stops, variables):
    """Return the tokens of three replies, each with the message that a client should get."""
    history, steps = START[1:], []
    reasoning = REASONING if may_think(tokenizer, variables) else ""
    for content, calls in (("", expressible(tokenizer)), ("", CALLS[:1]), (ANSWER, [])):
        text = written(tokenizer, content, calls, reasoning, variables, history)
        steps.append(
            (reply_tokens(tokenizer, stops, text), REASONING * (REASONING in text), content, calls)
        )
        ids = [f"earlier{len(history)}{at}"[-9:] for at in range(len(calls))]
        made = [
            {"id": each, "type": "function", "function": {"name": name, "arguments": arguments}}
            for each, (name, arguments) in zip(ids, calls, strict=True)
        ]
        history = [*history, {"role": "assistant", "content": "", "tool_calls": made}]
        history += [{"role": "tool", "tool_call_id": each, "content": "Done"} for each in ids]
    return steps


class Agent:
    def __init__(self, variables):
        self.messages, self._variables = list(START), variables

    def body(self):
        fields = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
        return fields | {
            "messages": self.messages,
            "tools": TOOLS,
            "chat_template_kwargs": self._variables,
        }

    def take(self, chunks):
        """Put a streamed reply together, run its calls, and return what it said."""
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        reasoning, content = (
            "".join(delta.get(key) or "" for delta in deltas)
            for key in ("reasoning_content", "content")
        )
        calls = []
        for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
            if "id" in part:
                calls.append({"id": part["id"], "type": "function", "function": part["function"]})
            else:
                calls[part["index"]]["function"]["arguments"] += part["function"]["arguments"]
        turn = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        self.messages += [turn | {"tool_calls": calls}]
        self.messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in calls
        ]
        if len(self.messages) > 6:  # Agents add reminders as they go.
            self.messages.append({"role": "system", "content": "Time is short."})
        made = [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]
        return reasoning, content, made
