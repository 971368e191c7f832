"""Shared memory, cut into frames of one chunk each."""

import mmap
import os
import tempfile
from pathlib import Path


class Arena:
    """Has no name that could outlive its processes, and takes memory only as it is written."""

    def __init__(self, descriptor: int, frame_bytes: int) -> None:
        self._file = os.fdopen(descriptor, "r+b")
        self.frame_bytes = frame_bytes
        self.memory = memoryview(mmap.mmap(descriptor, 0))

    @classmethod
    def create(cls, num_frames: int, frame_bytes: int) -> "Arena":
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("warmslot-kv")
        else:
            descriptor, name = tempfile.mkstemp()
            Path(name).unlink()
        os.ftruncate(descriptor, num_frames * frame_bytes)
        return cls(descriptor, frame_bytes)

    def fileno(self) -> int:
        return self._file.fileno()

    def frame(self, number: int) -> memoryview:
        return self.memory[number * self.frame_bytes : (number + 1) * self.frame_bytes]


class FramePool:
    """Counts references, so that a frame which is being read is not reused when it is evicted."""

    def __init__(self, num_frames: int) -> None:
        self.references: dict[int, int] = {}
        self._num_frames = num_frames
        self._freed: list[int] = []

    def allocate(self) -> int | None:
        if len(self.references) >= self._num_frames:
            return None
        frame = self._freed.pop() if self._freed else len(self.references)
        self.references[frame] = 1
        return frame

    def acquire(self, frame: int) -> None:
        self.references[frame] += 1

    def release(self, frame: int) -> None:
        self.references[frame] -= 1
        if not self.references[frame]:
            del self.references[frame]
            self._freed.append(frame)
