"""Our subscriber against vLLM's own publisher."""

import tempfile

import pytest

from benchmarks.server import wait_until
from cache.bookkeeping import Bookkeeping
from cache.hashing import BlockHasher
from cache.options import CacheOptions
from deployments.engines.state import ReplicaState

pytestmark = pytest.mark.vllm
HASHER = BlockHasher(2)


@pytest.fixture
def feed():
    from vllm.distributed import kv_events

    from deployments.engines.vllm_engine.events import EventSubscriber, Translator

    class Feed:
        def __init__(self, folder):
            self.endpoints = f"ipc://{folder}/events", f"ipc://{folder}/replay"
            self.publisher = kv_events.ZmqEventPublisher(0, *self.endpoints, buffer_steps=50)
            self.num_sent = 0

        def send(self, event):
            self.publisher.publish(kv_events.KVEventBatch(0.0, [event]))

        def store(self, hashes, parent, tokens, **fields):
            self.send(kv_events.BlockStored(hashes, parent, tokens, 2, None, "GPU", None, **fields))

        def remove(self, *hashes):
            self.send(kv_events.BlockRemoved(list(hashes), "GPU"))

        def listen(self):
            """Subscribe only now, so that all that was sent has to come by replay."""
            self.publisher._event_queue.join()
            state = ReplicaState(HASHER, CacheOptions(), 64, Bookkeeping())
            self.subscriber = EventSubscriber(Translator(state, 0), state.lock, *self.endpoints)
            wait_until(lambda: self.remove(0) or self.subscriber._next)
            return self.subscriber.translator

    with tempfile.TemporaryDirectory() as folder:
        feed = Feed(folder)
        yield feed
        feed.subscriber.close()
        feed.publisher.shutdown()


def test_missed_events_are_replayed_under_our_hashes(feed):
    feed.store([11, 12], None, [1, 2, 3, 4])
    feed.store([13], 12, [5, 6])
    feed.store([12], 11, [3, 4])  # A second copy, which outlives one removal.
    feed.store([21], None, [1, 2], extra_keys=[("tenant",)])
    feed.remove(13, 12)
    translator = feed.listen()
    expected = {*HASHER.hash([1, 2, 3, 4]), *HASHER.hash([1, 2], "tenant")}
    wait_until(lambda: translator.held == expected)


def test_a_gap_too_old_to_replay_is_warned_of_and_later_events_count(feed, caplog):
    for number in range(100):
        feed.store([100 + number], None, [number, 0])
    translator = feed.listen()
    wait_until(lambda: HASHER.hash([99, 0])[0] in translator.held)
    assert HASHER.hash([0, 0])[0] not in translator.held
    assert "events are lost" in caplog.text
