"""Agent dialogues from tau-bench, replayed turn by turn."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.resources import MODEL, public_data


def read_dialogues():
    lines = public_data("tau-bench/airline.jsonl").read_text().splitlines()
    return [json.loads(line)["messages"] for line in lines]


def _as_text(message):
    text = message.get("content") or json.dumps(message.get("tool_calls", ""))
    return {"role": "user" if message["role"] == "tool" else message["role"], "content": text}


def replay(server, num_dialogues, num_turns, max_tokens):
    """Run dialogues at once, and return the replica and the usage of each turn of each."""

    def run(messages):
        ends = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        replies = [
            server.openai.chat.completions.with_raw_response.create(
                model=MODEL,
                messages=[_as_text(message) for message in messages[:end]],
                max_tokens=max_tokens,
                temperature=0,
            )
            for end in ends[:num_turns]
        ]
        return [(reply.headers["x-warmslot-replica"], reply.parse().usage) for reply in replies]

    with ThreadPoolExecutor(num_dialogues) as pool:
        return list(pool.map(run, read_dialogues()[:num_dialogues]))
