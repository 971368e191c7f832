"""A decision, in terms that an operator can read."""

from router.router import Decision


def explain(decision: Decision, block_size: int) -> dict[str, object]:
    peer = decision.peer
    return {
        "prompt_tokens": decision.prompt.num_tokens,
        "predicted_tokens": decision.predicted_tokens,
        "common_tokens": decision.ancestry.num_common * block_size,
        "replica": decision.chosen.replica.id,
        "slot": decision.slot.number,
        "reason": decision.slot.reason,
        "pull": peer and {"replica": peer.id, "tokens": peer.num_blocks * block_size},
        "replicas": [
            {
                "id": candidate.replica.id,
                "cost_s": candidate.cost,
                "queued_tokens": candidate.replica.queued_tokens,
                "requests": candidate.replica.num_requests,
                "match": {
                    "device": (match := candidate.match).confirmed * block_size,
                    "coming": (match.expected - match.confirmed) * block_size,
                    "ram": (match.with_ram - match.expected) * block_size,
                    "disk": (match.with_disk - match.with_ram) * block_size,
                },
            }
            for candidate in decision.candidates
        ],
    }
