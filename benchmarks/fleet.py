"""What one ingress takes before 64 full replicas: python -m benchmarks.fleet"""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from benchmarks.fleet_app import NAMES
from benchmarks.ingress_cost import CACHED_TOKENS, CHAT, SHORT_TOKENS, TURNS, read_cpu
from benchmarks.pretend import Message, Pretend, chat_body, history
from benchmarks.server import Server, cached_tokens, wait_until

CONVERSATIONS = 352  # of 100,000 tokens: a tenth more than the replicas hold
IDLE_SECONDS = 5


def measure(server: Server, pretend: Pretend) -> None:
    wait_until(lambda: len(server.replicas()) == len(NAMES))
    [ingress], texts = server.ingresses(), list(islice(pretend.texts(seed=0), 1000))
    print(f"At its start, the ingress has {ingress.memory_info().rss >> 20} MiB.", flush=True)

    def send(number: int, messages: list[Message]) -> int:
        body = chat_body(messages, SHORT_TOKENS, cache_salt=str(number))
        return cached_tokens(server.http.post(CHAT, json=body).raise_for_status())

    def start_of(number: int) -> list[Message]:
        return history(iter(random.Random(number).sample(texts, len(texts))), CACHED_TOKENS)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda number: send(number, start_of(number)), range(CONVERSATIONS)))
    blocks = sum(replica["indexed_blocks"] for replica in server.replicas())
    peak = Path(f"/proc/{ingress.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"With {blocks * 16 / 1e6:.1f}M tokens indexed, its peak has been {int(peak) >> 10} MiB.")

    before = read_cpu(server)
    time.sleep(IDLE_SECONDS)
    idle = (read_cpu(server) - before)["ingress"] / IDLE_SECONDS / 1e9
    messages, num_bytes = start_of(CONVERSATIONS - 1), server.metric("event_bytes_total")
    before = read_cpu(server)
    for text in islice(pretend.texts(seed=1), TURNS):
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}]
        assert send(CONVERSATIONS - 1, messages[:-1]) > CACHED_TOKENS
    milliseconds = (read_cpu(server) - before)["ingress"] / TURNS / 1e6
    time.sleep(2)  # The last events come.
    num_bytes = (server.metric("event_bytes_total") - num_bytes) / TURNS
    print(f"A turn takes it {milliseconds:.0f} ms, and sends it {num_bytes:.0f} bytes of events.")
    print(f"Idle, it takes {idle:.1%} of a core.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pretend = Pretend(Path(folder))
        with pretend.serve(app="benchmarks.fleet_app:app", ram_cache=0) as server:
            measure(server, pretend)


if __name__ == "__main__":
    main()
