"""All that a model keeps between steps, in the groups of `cache/groups.py`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cache.groups import Kind, KVGroup, KVLayout
from deployments.engines.scheduling.state_cache import Page
from deployments.engines.torch_engine.kv import PagedKV, lazy_zeros
from deployments.models.architecture import Architecture, GatedDelta, SelfAttention

_KINDS: tuple[Kind, ...] = ("full", "window", "recurrent")


class Slot(NamedTuple):
    """Where a layer's cache is."""

    kind: Kind
    number: int  # among the layers of that kind


class CacheShape:
    """Sorts a model's layers into groups. The layers of a group all have the same sizes."""

    def __init__(self, arch: Architecture) -> None:
        # The tiers hang state on the chunks of full layers, so a model must have some.
        has_full = any(not attention.window for attention in arch.parts(SelfAttention))
        frees_windows = arch.frees_windows and has_full
        self.slots: list[Slot] = []
        self.counts = Counter[Kind]()
        self.attention: dict[Kind, SelfAttention] = {}  # one that stands for its group
        self.state_size = 0  # of a recurrent layer
        written: dict[int | None, Slot] = {}  # by window
        for mixer in (layer.mixer for layer in arch.layers):
            if isinstance(mixer, GatedDelta):
                self.state_size = mixer.state_size
                self.slots.append(self._next_slot("recurrent"))
                continue
            if mixer.key:
                kind: Kind = "window" if mixer.window and frees_windows else "full"
                self.attention[kind], written[mixer.window] = mixer, self._next_slot(kind)
            self.slots.append(written[mixer.window])
        self.kinds = [kind for kind in _KINDS if self.counts[kind]]

    def bytes_per_token(self, kind: Kind, dtype: torch.dtype) -> int:
        layer = self.attention[kind]
        return 2 * self.counts[kind] * layer.num_kv_heads * layer.head_size * dtype.itemsize

    def layout(self, block_size: int, dtype: torch.dtype) -> KVLayout:
        """A page of each group is one block, so a prompt can resume wherever there is state."""
        groups = []
        for kind in self.kinds:
            window, page_bytes = 0, 4 * self.counts[kind] * self.state_size
            if kind != "recurrent":
                window = (self.attention[kind].window or 0) if kind == "window" else 0
                page_bytes = block_size * self.bytes_per_token(kind, dtype)
            groups.append(KVGroup(kind, block_size, window, page_bytes))
        return KVLayout(block_size, tuple(groups))

    def _next_slot(self, kind: Kind) -> Slot:
        self.counts[kind] += 1
        return Slot(kind, self.counts[kind] - 1)


class CacheTensors:
    def __init__(
        self,
        shape: CacheShape,
        num_pages: Sequence[int],
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`num_pages` has a number for each group."""
        self._kinds, sizes = shape.kinds, dict(zip(shape.kinds, num_pages, strict=True))
        self.kv = {
            kind: PagedKV(
                num_layers=shape.counts[kind],
                num_kv_heads=layer.num_kv_heads,
                head_size=layer.head_size,
                num_blocks=sizes[kind],
                block_size=block_size,
                dtype=dtype,
                device=device,
            )
            for kind, layer in shape.attention.items()
        }
        # [pages, layers, state size]. One more page stays zero, as the state before any token.
        self.states: Tensor | None = None
        if "recurrent" in sizes:
            size = sizes["recurrent"] + 1, shape.counts["recurrent"], shape.state_size
            self.states = lazy_zeros(size, torch.float32, device)

    def read_part(self, pages: Sequence[Page], part: int, frame: memoryview) -> None:
        """Copy out one frame's worth of a checkpoint, which is its pages one after another."""
        target = torch.frombuffer(frame, dtype=torch.uint8)
        end = 0
        for piece, start, end in self._pieces(pages, part, len(target)):
            target[start:end].copy_(piece, non_blocking=True)
        target[end:] = 0  # The frame has held something else.

    def write_part(self, pages: Sequence[Page], part: int, frame: memoryview) -> None:
        source = torch.frombuffer(frame, dtype=torch.uint8)
        for piece, start, end in self._pieces(pages, part, len(source)):
            piece.copy_(source[start:end])

    def _pieces(
        self, pages: Sequence[Page], part: int, frame_bytes: int
    ) -> Iterator[tuple[Tensor, int, int]]:
        """Yield each run of bytes that the part has, with its start and end in the frame."""
        at = -part * frame_bytes
        for group, page in pages:
            runs = self._bytes_of(self._kinds[group], page or 0)  # [layers, bytes]
            if page is not None and -runs.numel() < at < frame_bytes:
                for layer, start in enumerate(range(at, at + runs.numel(), runs.shape[1])):
                    first, end = max(0, start), min(frame_bytes, start + runs.shape[1])
                    if first < end:
                        yield runs[layer, first - start : end - start], first, end
            at += runs.numel()

    def _bytes_of(self, kind: Kind, page: int) -> Tensor:
        if kind == "recurrent" and self.states is not None:
            return self.states[page].view(torch.uint8)
        return self.kv[kind].view_block(page).flatten(1).view(torch.uint8)
