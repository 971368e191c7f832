"""Joins, splits and moves messages until a template can take them in that order.

No message's place depends on a later turn, so each prompt can be a prefix of the next.
"""

from collections.abc import Iterator
from itertools import takewhile

from deployments.api.chat.templates.habits import Habits
from deployments.api.chat.templates.jinja import Message


def arrange(messages: list[Message], habits: Habits) -> list[Message]:
    """Return the messages that the template will get, still in OpenAI's form."""
    messages = list(map(_without_nulls, messages))
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = []
    for turn, results, notes in _steps(messages[len(leading) :]):
        rest += [
            *(_one_call_each(turn, results) if habits.one_call_a_turn else [turn, *results]),
            *notes,
        ]
    if habits.leading_systems != "many" and len(leading) > 1:
        leading = [leading[0] | {"content": joined(*(each["content"] for each in leading))}]
    if not habits.later_systems:
        rest = _without_systems(rest)
    return leading + (_alternating(rest) if habits.alternates else rest)


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without_nulls(message: Message) -> Message:
    """Templates ask `'tool_calls' in message`, and join `content` to other strings."""
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"content": given.get("content", "")}


def _steps(messages: list[Message]) -> Iterator[tuple[Message, list[Message], list[Message]]]:
    """Yield each message with the results of its calls, and the system messages among those.

    Results come in the order of the calls, since most templates show no ids.
    """
    at = 0
    while at < len(messages):
        turn, end = messages[at], at + 1
        places = {call["id"]: place for place, call in enumerate(turn.get("tool_calls", ()))}
        while places and end < len(messages) and messages[end]["role"] in ("tool", "system"):
            end += 1
        following, at = messages[at + 1 : end], end
        results = [message for message in following if message["role"] == "tool"]
        if len(places) == len(turn.get("tool_calls", ())):
            results.sort(key=lambda result: places.get(result.get("tool_call_id"), len(places)))
        yield turn, results, [message for message in following if message["role"] == "system"]


def _one_call_each(turn: Message, results: list[Message]) -> list[Message]:
    """Make as many turns as there are calls, each followed by its result."""
    first, *others = turn.get("tool_calls") or [None]
    messages = [turn | {"tool_calls": [first]} if first else turn, *results[:1]]
    for at, call in enumerate(others, 1):
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            *results[at : at + 1],
        ]
    return messages + results[len(others) + 1 :]


def _without_systems(messages: list[Message]) -> list[Message]:
    """Add each system message to a neighbour. As a user's turn, it would end the tool loop."""
    placed: list[Message] = []
    note = ""
    for message in messages:
        if message["role"] == "system":
            note = joined(note, message["content"] and f"System: {message['content']}")
            if placed[-1]["role"] != "assistant":
                placed[-1], note = _followed_by(placed[-1], note), ""
            continue
        if note and message["role"] == "assistant":
            placed += [{"role": "user", "content": note}, message]
        else:
            placed.append(message | {"content": joined(note, message["content"])})
        note = ""
    return [*placed, {"role": "user", "content": note}] if note else placed


def _alternating(messages: list[Message]) -> list[Message]:
    """Such templates also refuse a message that is empty, so it becomes a space."""
    placed: list[Message] = []
    for message in messages:
        last = placed[-1] if placed else {"role": None}
        roles = last["role"], message["role"]
        if roles == ("user", "user"):
            placed[-1] = _followed_by(last, message["content"])
        elif roles == ("tool", "user"):
            placed[-1] = _followed_by(last, f"User: {message['content']}")
        elif roles == ("assistant", "assistant") and "tool_calls" not in last:
            placed[-1] = _followed_by(
                last | message | {"content": last["content"]}, message["content"]
            )
        elif roles == (None, "assistant"):
            placed += [{"role": "user", "content": ""}, message]
        else:
            placed.append(message)
    return [m if m["content"] or "tool_calls" in m else m | {"content": " "} for m in placed]


def _followed_by(message: Message, text: str) -> Message:
    return message | {"content": joined(message["content"], text)}
