import pytest

from cache.hashing import BlockHasher
from deployments.ingress.failover import Failover, ReplicaError
from deployments.protocol import (
    Delta,
    GoneError,
    OverloadedError,
    Start,
    UnavailableError,
)
from tests.toy import make_request


class Replicas:
    """Each attempt sends so many tokens, which count upwards, and then fails in the given way."""

    def __init__(self, *attempts, names="0123"):
        self.names = names
        self.attempts, self.tried, self.num_failovers = list(attempts), "", 0

    async def attempt(self, request, avoid):
        count, error = self.attempts.pop(0)
        name = min(set(self.names) - avoid)
        self.tried += name
        for token in range(len(request.output), len(request.output) + count):
            start = Start({}, replica=name) if token == len(request.output) else None
            yield Delta([token], "length" if token + 1 == request.max_tokens else None, start)
        raise ReplicaError(name, error())

    async def wake(self):
        pass

    def ready(self):
        return frozenset(self.names)

    async def run(self):
        def count():
            self.num_failovers += 1

        request = make_request(BlockHasher(16), [1], 5)
        return [delta async for delta in Failover(self, count).generate(request)]


@pytest.mark.parametrize("num_sent", [0, 2])
async def test_the_client_gets_each_token_and_the_start_once(num_sent):
    replicas = Replicas(
        (0, OverloadedError), (num_sent, UnavailableError), (0, GoneError), (5, None)
    )
    deltas = await replicas.run()
    assert [token for delta in deltas for token in delta.tokens] == [0, 1, 2, 3, 4]
    assert [bool(delta.start) for delta in deltas] == [True, False, False, False, False]
    assert (replicas.tried, replicas.num_failovers) == ("0102", 1)


async def test_a_poisonous_request_is_given_up_after_its_second_replica():
    replicas = Replicas(*[(1, UnavailableError)] * 4)
    with pytest.raises(UnavailableError, match="Two replicas"):
        await replicas.run()
    assert len(replicas.attempts) == 2


async def test_a_lone_replica_that_still_answers_gets_another_try(monkeypatch):
    monkeypatch.setattr("deployments.ingress.failover._SETTLE_SECONDS", 0)
    replicas = Replicas((2, UnavailableError), (3, None), names="0")
    assert len(await replicas.run()) == 5
