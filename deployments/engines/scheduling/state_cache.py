"""The pages of windowed and recurrent layers: those that sequences use, and those that are kept.

Each such group has a pool of its own, in which a page stands for one block of tokens. A windowed
page holds that block's KV. A recurrent page holds the state after the block, or, while a sequence
is in the middle of it, after the sequence's last token. Points count blocks, as in `KVLayout`.
"""

from collections import abc
from typing import NamedTuple

from cache.groups import KVGroup, KVLayout
from cache.hashing import BlockHash
from cache.pool import BlockPool
from deployments.engines.scheduling.sequence import Sequence
from deployments.engines.scheduling.step import Span
from deployments.engines.state import ReplicaState

# A pool has room for one conversation in any case, and for so many if they fit in so many bytes.
_FEW_CONVERSATIONS, _FEW_BYTES = 4, 256 * 2**20
# State that was only passed on the way is *spare*, and counts as unused for up to this long.
_SPARE_SECONDS = 1200
_SPARE_SHARE = 16  # A step evicts at most one in so many pages to keep spare recurrent state.


class Page(NamedTuple):
    group: int
    number: int | None  # None in a restore, for a page that the device has already


def count_pages(layout: KVLayout, num_blocks: int, max_conversations: int) -> tuple[int, ...]:
    """Give each group with state as many bytes as the full one, as far as that is of use."""
    full_bytes, counts = num_blocks * layout.groups[0].page_bytes, []
    for group in (layout.groups[number] for number in layout.stateful):
        each = 2 * _quota(group)  # to run a conversation, and to keep it
        count = min(full_bytes // group.page_bytes, each * max_conversations)
        count = max(count, each, min(each * _FEW_CONVERSATIONS, _FEW_BYTES // group.page_bytes))
        counts.append(min(count, num_blocks) if group.kind == "window" else count)
    return tuple(counts)


def _quota(group: KVGroup) -> int:
    """Count the pages to go on from a point, the one that a sequence is in, and the next."""
    return group.reach + 2


class StateCache:
    """Running sequences never want more pages than there are, so state causes no preemption.

    With no group that has state, every method does nothing.
    """

    def __init__(self, state: ReplicaState, num_pages: abc.Sequence[int]) -> None:
        """A pool needs room to restore one point while it holds another, as in `count_pages`."""
        self._layout = state.layout
        self.groups = {
            number: (_Windows if state.layout.groups[number].kind == "window" else _Recurrent)(
                number, count, state
            )
            for number, count in zip(state.layout.stateful, num_pages, strict=True)
        }

    def resume_point(self, hashes: abc.Sequence[BlockHash], limit: int) -> int:
        """Return the last point up to `limit` for which the device has all the state."""
        if not self.groups:
            return limit
        # A page's key begins with the number of its group.
        return self._layout.resume_point(
            hashes, limit, lambda k: k in self.groups[k[0]].pool.by_hash
        )

    def can_admit(self, sequence: Sequence, point: int) -> bool:
        return all(group.can_admit(sequence, point) for group in self.groups.values())

    def admit(self, sequence: Sequence, point: int) -> None:
        for group in self.groups.values():
            group.admit(sequence, point)

    def count_room(self, sequence: Sequence, num_tokens: int) -> int:
        """Say for how many of a sequence's next tokens there are pages now. Copies hold some."""
        for group in self.groups.values():
            num_tokens = min(num_tokens, group.count_room(sequence))
        return num_tokens

    def prepare(self, sequence: Sequence, span: Span) -> None:
        """Give a span the pages that it reads and writes."""
        for group in self.groups.values():
            group.prepare(sequence, span)

    def prepare_restore(self, sequence: Sequence, start: int, stop: int) -> list[Page]:
        """Return the pages of the checkpoint at `stop`, which a copy is to fill."""
        pages = []
        for number, group in self.groups.items():
            indices = self._layout.state_pages(number, stop)
            fresh = group.allocate(sequence, [index for index in indices if index >= start])
            pages += [Page(number, fresh.get(index)) for index in indices]
        return pages

    def advance(self, sequence: Sequence, before: int, now: float) -> None:
        """Take in the fresh pages, if the sequence has got further than `before` tokens."""
        for group in self.groups.values():
            group.advance(sequence, before, now)

    def release(self, sequence: Sequence, now: float) -> None:
        for group in self.groups.values():
            group.release(sequence, now)

    def find(self, hashes: abc.Sequence[BlockHash], point: int) -> list[Page] | None:
        """Return the pages of a checkpoint in the order of its bytes, if the device has them."""
        found = ((n, group.find(hashes, point)) for n, group in self.groups.items())
        pages = [Page(number, page) for number, table in found for page in table.values()]
        return None if any(page.number is None for page in pages) else pages

    def pin(self, pages: abc.Iterable[Page]) -> None:
        for group, number in pages:
            self.groups[group].pool.acquire([] if number is None else [number])

    def unpin(self, pages: abc.Iterable[Page]) -> None:
        for group, number in pages:
            self.groups[group].pool.release([] if number is None else [number])

    def clear(self) -> None:
        for group in self.groups.values():
            group.pool.clear()


class _Group:
    def __init__(self, number: int, num_pages: int, state: ReplicaState) -> None:
        self.pool = BlockPool(num_pages, state.log, state.leases)
        self._number, self._layout, self._planner = number, state.layout, state.planner
        self._block_size, self._spec = state.layout.block_size, state.layout.groups[number]
        self._reach, self._num_promised = self._spec.reach, 0
        # Each running sequence's pages by their index, and those that a step or a copy is filling.
        self._tables: dict[Sequence, dict[int, int]] = {}
        self._fresh: dict[Sequence, dict[int, int]] = {}

    def count_room(self, sequence: Sequence) -> int:
        raise NotImplementedError

    def prepare(self, sequence: Sequence, span: Span) -> None:
        raise NotImplementedError

    def find(self, hashes: abc.Sequence[BlockHash], point: int) -> dict[int, int | None]:
        indices = self._layout.state_pages(self._number, point)
        return {index: self.pool.by_hash.get(self._key(hashes, index)) for index in indices}

    def can_admit(self, sequence: Sequence, point: int) -> bool:
        quota, found = self._quota(sequence), list(self._cached(sequence, point).values())
        if self._num_promised + quota > self.pool.num_blocks:
            return False
        # A restore fills a second set of pages while the sequence holds the first.
        return self.pool.can_allocate(min(self._reach, len(sequence.hashes) - point), found)

    def admit(self, sequence: Sequence, point: int) -> None:
        self._num_promised += self._quota(sequence)
        self._tables[sequence] = table = self._cached(sequence, point)
        self.pool.acquire(list(table.values()))

    def allocate(self, sequence: Sequence, indices: abc.Sequence[int]) -> dict[int, int]:
        self._fresh[sequence] = dict(zip(indices, self.pool.allocate(len(indices)), strict=True))
        return self._fresh[sequence]

    def advance(self, sequence: Sequence, before: int, now: float) -> None:
        table, fresh = self._tables[sequence], self._fresh.pop(sequence, {})
        if sequence.num_computed == before:  # A restore has failed.
            self.pool.release(list(fresh.values()))
            return
        self._drop_outdated(table, before)
        table |= fresh
        start, point = before // self._block_size, sequence.num_computed // self._block_size
        if point == start:
            return
        filled = sorted(index for index in table if start <= index < point)
        self._publish(sequence, [index for index in filled if self._is_kept(sequence, index)])
        for index in sorted(index for index in table if index < point - self._reach):
            self.pool.release([table.pop(index)], now - self._count_age(sequence, index))
        tail = self._planner.floor(start)
        if self._planner.floor(point) > tail > len(sequence.request.hashes):
            for index, page in self._cached(sequence, tail).items():  # It is no longer the last.
                self.pool.acquire([page])
                self.pool.release([page], now - self._count_age(sequence, index))

    def release(self, sequence: Sequence, now: float) -> None:
        if (table := self._tables.get(sequence)) is None:
            return
        point = sequence.num_computed // self._block_size
        self._publish(sequence, [index for index in table if index == point - 1])
        self.pool.release([*table.values(), *self._fresh.pop(sequence, {}).values()], now)
        del self._tables[sequence]
        self._num_promised -= self._quota(sequence)

    def _quota(self, sequence: Sequence) -> int:
        return _quota(self._spec)

    def _drop_outdated(self, table: dict[int, int], before: int) -> None:
        pass

    def _is_kept(self, sequence: Sequence, index: int) -> bool:
        return True

    def _key(self, hashes: abc.Sequence[BlockHash], index: int) -> BlockHash:
        return self._layout.page_key(self._number, hashes, index)

    def _cached(self, sequence: Sequence, point: int) -> dict[int, int]:
        found = self.find(sequence.hashes, min(point, len(sequence.hashes)))
        return {index: page for index, page in found.items() if page is not None}

    def _publish(self, sequence: Sequence, indices: list[int]) -> None:
        if sequence.is_caching:
            keys = {index: self._key(sequence.hashes, index) for index in indices}
            self.pool.publish(self._tables[sequence], keys, indices)

    def _count_age(self, sequence: Sequence, index: int) -> float:
        """Say for how long a page that a sequence has left behind should count as unused."""
        served = range(index + 1, index + 1 + self._reach)  # the points that need it
        tail = self._planner.floor(sequence.num_computed // self._block_size)
        in_answer = tail > len(sequence.request.hashes)  # The tiers may yet get the state there.
        if (in_answer and tail in served) or any(point in served for point in sequence.points):
            return 0
        # The age halves if it serves the end of a chunk, again if that chunk's number is even, and
        # so on, so that spare state thins out evenly. The highest bit that changes tells which.
        first, last = index // self._planner.width, (served.stop - 1) // self._planner.width
        level: int = (first ^ last).bit_length()
        return _SPARE_SECONDS / (1 << level)


class _Windows(_Group):
    def count_room(self, sequence: Sequence) -> int:
        num_pages = self.pool.num_free + self.pool.num_cached
        return -sequence.num_computed % self._block_size + num_pages * self._block_size

    def prepare(self, sequence: Sequence, span: Span) -> None:
        size, end = self._block_size, -(-(span.start + len(span.tokens)) // self._block_size)
        pages = self._tables[sequence] | self.allocate(sequence, range(-(-span.start // size), end))
        first = end - len(pages)  # Nothing before it is read.
        span.window_blocks = [0] * first + [pages[index] for index in range(first, end)]

    def _quota(self, sequence: Sequence) -> int:
        num_tokens = len(sequence.request.prompt) + sequence.request.max_tokens - 1
        return min(_quota(self._spec), -(-num_tokens // self._block_size))


class _Recurrent(_Group):
    """A step writes a new page and leaves the old one, so one that fails has changed nothing."""

    def count_room(self, sequence: Sequence) -> int:
        return sequence.num_pending if self.pool.can_allocate(1) else 0

    def prepare(self, sequence: Sequence, span: Span) -> None:
        size, end = self._block_size, span.start + len(span.tokens)
        last = (end - 1) // size
        passed = [i for i in range(span.start // size, last) if self._is_kept(sequence, i)]
        passed.sort(key=lambda index: self._count_age(sequence, index))  # the most useful first
        pool, num_likely = self.pool, sum(index + 1 in sequence.points for index in passed)
        num_wanted = num_likely + pool.num_free + max(1, pool.num_blocks // _SPARE_SHARE)
        del passed[min(num_wanted, pool.num_free + pool.num_cached - 1) :]
        fresh = self.allocate(sequence, [*sorted(passed), last])
        span.state = self._tables[sequence][(span.start - 1) // size] if span.start else None
        span.new_states = [(min(end, (index + 1) * size), page) for index, page in fresh.items()]

    def _drop_outdated(self, table: dict[int, int], before: int) -> None:
        if before % self._block_size:
            self.pool.release([table.pop(before // self._block_size)])

    def _is_kept(self, sequence: Sequence, index: int) -> bool:
        return index + 1 in sequence.points or not (index + 1) % self._planner.width
