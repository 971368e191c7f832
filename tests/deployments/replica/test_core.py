"""A replica without Ray."""

import pytest

from deployments.protocol import InvalidRequestError
from deployments.replica.core import _fit
from tests.toy import ToyReplica, make_request


def test_a_replica_with_less_room_shortens_the_answer_or_refuses_the_prompt():
    request = make_request(ToyReplica().hasher, range(10), 100)
    assert [_fit(request, room).max_tokens for room in (11, 50, 500)] == [1, 40, 100]
    with pytest.raises(InvalidRequestError, match="10 tokens"):
        _fit(request, 10)
