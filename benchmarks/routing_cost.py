"""What a routing decision costs as the prompt grows: python -m benchmarks.routing_cost"""

import random
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from cache.chunks import ChunkPlanner
from cache.events import Stored
from cache.groups import KVLayout
from cache.hashing import BlockHasher
from cache.rates import Rates
from cache.slots import Slot, SlotSummary
from router.messages import Load, Update
from router.policy import Prompt
from router.pricing import Warmslot
from router.router import Router

HASHER, PLANNER = BlockHasher(16), ChunkPlanner(KVLayout.dense(16), 256)
NUM_REPLICAS = 64


def milliseconds(action: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        began = time.thread_time()
        action()
        times.append(time.thread_time() - began)
    return 1000 * median(times)


def busy_router(tokens: list[int]) -> Router:
    """Every replica holds some of the prompt, in two tiers, and has full slots and a queue."""
    rng, hashes = random.Random(0), HASHER.hash(tokens)
    router = Router(16, 0.5, Warmslot())
    for name in map(str, range(NUM_REPLICAS)):
        held = hashes[: rng.randrange(len(hashes))]
        chains = [[*hashes[:8], rng.randbytes(32)] for _ in range(255)] + [held]
        slots = [Slot(n, chain, len(chain), 1, 0, 0, 100) for n, chain in enumerate(chains)]
        events = [Stored("device", held[: len(held) // 2]), Stored("ram", PLANNER.keys(held))]
        load = Load(20, 2, (range(500), range(3000), range(9000)))
        router.replicas[name] = index = router.new_index(name)
        index.apply(
            Update(
                1,
                [*events, *map(SlotSummary.of, slots)],
                True,
                load,
                Rates(2e-4),
                30_000,
                256,
                0,
                PLANNER,
            ),
            0,
        )
    for length in (8, 9, len(hashes) // 2, len(hashes) - 20):
        earlier = Prompt(
            f"earlier {length}", [*hashes[:length], rng.randbytes(32)], 16 * length + 20
        )
        router.record(decision := router.decide(earlier, 0), 0)
        router.commit(decision)
    return router


def place(router: Router, prompt: Prompt) -> None:
    decision = router.decide(prompt, 1)
    router.record(decision, 1)
    router.commit(decision)
    decision.chosen.replica.settle(prompt.request_id)


def index_bytes_per_block(num_blocks: int) -> float:
    tracemalloc.start()
    index = Router(16, 0.5, Warmslot()).new_index("0")
    update = Update(1, [], True, Load(), Rates(), 0, 0, 0, PLANNER)
    index.apply(replace(update, events=[Stored("device", HASHER.hash(range(16 * num_blocks)))]), 0)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / num_blocks


def main() -> None:
    print(f"{NUM_REPLICAS} replicas; median ms of CPU")
    print("   tokens  decision  index update  hashing  index bytes a block")
    for length in (10_000, 100_000, 1_000_000):
        tokens = random.Random(1).choices(range(50_000), k=length)
        router, prompt = busy_router(tokens), Prompt("id", HASHER.hash(tokens), length)
        deciding = milliseconds(partial(router.decide, prompt, 1), 101)
        updating = milliseconds(partial(place, router, prompt), 11) - deciding
        hashing = milliseconds(partial(HASHER.hash, tokens), 5)
        memory = index_bytes_per_block(length // 16)
        print(f"{length:9} {deciding:9.2f} {updating:13.2f} {hashing:8.1f} {memory:20.0f}")


if __name__ == "__main__":
    main()
