"""Agent dialogues from tau-bench, replayed turn by turn."""

from concurrent.futures import ThreadPoolExecutor

from deployments.replay.bench import Workload, turns_of
from deployments.replay.readers import read_dialogues
from tests.resources import MODEL, public_data


def replay(server, num_dialogues, num_turns, max_tokens):
    """Run dialogues at once, and return the replica and the usage of each turn of each."""
    workload = Workload(turns=num_turns, max_tokens=max_tokens, flatten_tools=True)
    create = server.openai.chat.completions.with_raw_response.create

    def run(dialogue):
        replies = [create(model=MODEL, **body) for body in turns_of(dialogue, workload)]
        return [(reply.headers["x-warmslot-replica"], reply.parse().usage) for reply in replies]

    dialogues = read_dialogues(public_data("tau-bench/airline.jsonl"))[:num_dialogues]
    with ThreadPoolExecutor(num_dialogues) as pool:
        return list(pool.map(run, dialogues))
