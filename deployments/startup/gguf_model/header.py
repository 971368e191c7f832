"""Reads what a GGUF file says of itself, and trusts none of its counts."""

import math
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from deployments.models.config import UnsupportedModelError
from deployments.models.family import Value

# Several times what the largest models need. They bound the work that a damaged count can cause.
_MAX_HEADER_BYTES = 2**27
_MAX_ITEMS = 2**21
_MAX_TENSORS = 2**15
_MAX_AXES = 4

_OTHER_FILES = {
    b"version https://git-lfs": "is a git-LFS pointer, and not the model: run git lfs pull",
    b"<": "is a web page, and not a GGUF file: download it again",
    b"lmgg": "is in the older GGML format: use a GGUF file",
    b"tjgg": "is in the older GGML format: use a GGUF file",
}
REQUIRED: Any = object()
_KINDS = {int: "a whole number", float: "a finite number", str: "text", bool: "true or false"}


@dataclass(frozen=True, slots=True)
class HeaderTensor:
    format: str  # ggml's name for it
    shape: tuple[int, ...]  # in torch's order, which is the reverse of ggml's
    offset: int  # from the start of the file
    num_bytes: int


class Header:
    """Each value is asked for with its type, so that a wrong one is refused by its key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            _check_start(path)
            reader = _Reader(path)
        except OSError as error:
            raise UnsupportedModelError(f"cannot read {path}: {error.strerror}") from None
        except UnsupportedModelError:
            raise
        except (ValueError, KeyError) as error:
            raise damaged(path, str(error)[:200]) from None
        self._fields = reader.fields
        self.tensors: dict[str, HeaderTensor] = {}
        end = int(reader.data_offset)
        for each in reader.tensors:
            # Tensors follow each other, so this also finds a damaged type or shape.
            if each.data_offset != end + -end % int(reader.alignment):
                raise damaged(path, f"the tensor {each.name!r} is out of place")
            end = each.data_offset + each.n_bytes
            shape = tuple(reversed(each.shape.tolist()))
            self.tensors[each.name] = HeaderTensor(
                each.tensor_type.name, shape, each.data_offset, each.n_bytes
            )

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def get(self, key: str, kind: type[Value], default: Value = REQUIRED) -> Value:
        if key not in self and default is not REQUIRED:
            return default
        value = self._contents(key)
        if kind is float and type(value) in (int, float):
            with np.errstate(over="ignore"):
                value = float(str(np.float32(value)))  # 0.6, as was meant, and not 0.60000002.
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise UnsupportedModelError(f"{key} in {self.path} is not {_KINDS[kind]}")
        return value

    def is_list(self, key: str) -> bool:
        return isinstance(self._contents(key), list)

    def get_list(self, key: str, kind: type[Value]) -> list[Value]:
        values = self._contents(key)
        allowed = {int, float} if kind is float else {kind}
        if not isinstance(values, list) or not set(map(type, values)) <= allowed:
            raise UnsupportedModelError(
                f"{key} in {self.path} is not a list in which each item is {_KINDS[kind]}"
            )
        return values

    def _contents(self, key: str) -> Any:
        if key not in self:
            raise UnsupportedModelError(f"{self.path} lacks {key}")
        try:
            return self._fields[key].contents()
        except UnicodeDecodeError:
            raise damaged(self.path, f"{key} is not UTF-8") from None


def damaged(path: Path, sign: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{path} is damaged: {sign}")


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise UnsupportedModelError(f"{path} is empty")
    if not b"GGUF".startswith(start[:4]):
        known = [what for magic, what in _OTHER_FILES.items() if start.startswith(magic)]
        other = "is not a GGUF file: for safetensors, give the model's folder"
        raise UnsupportedModelError(f"{path} {known[0] if known else other}")
    if len(start) < 8:
        return
    if int.from_bytes(start[4:8], "big") in (2, 3):
        raise UnsupportedModelError(f"{path} is big-endian: use a little-endian file")
    if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
        raise UnsupportedModelError(f"{path} has GGUF version {version}, and only 2 and 3 are read")


class _Reader(GGUFReader):
    """gguf's reader, made to check its bounds and to read a list in one go.

    As it comes, it takes many seconds over a large vocabulary, and follows a damaged count for
    hours, since a read past the end gives it an empty array.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._is_in_header = path, True
        super().__init__(os.fspath(path))

    def _get(
        self,
        offset: int,
        dtype: DTypeLike,
        count: int = 1,
        override_order: Literal["I", "S", "<"] | None = None,
    ) -> NDArray[Any]:
        self._check_end(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _check_end(self, end: int) -> None:
        if self._is_in_header and end > _MAX_HEADER_BYTES:
            raise ValueError("a length in its header is far too large")
        if end > len(self.data):
            part = "its header" if self._is_in_header else "a tensor"
            raise UnsupportedModelError(
                f"{self._path} is cut short or damaged: it has {len(self.data):,} bytes, "
                f"and {part} goes on to {end:,}. Download it again"
            )

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > _MAX_ITEMS:
            raise ValueError(f"its header has a list of {count:,} items")
        if kind == GGUFValueType.ARRAY:
            raise ValueError("its header has a list of lists")
        if kind == GGUFValueType.STRING:
            parts, end = self._get_strings(start, count)
        else:
            parts = [self._get(start, self.gguf_scalar_to_np[kind], count)]
            end = start + parts[0].nbytes
        return end - orig_offs, parts, list(range(len(parts))), [GGUFValueType.ARRAY, kind]

    def _get_strings(self, end: int, count: int) -> tuple[list[NDArray[Any]], int]:
        data, strings = np.asarray(self.data), []  # A memmap is slow to slice.
        for _ in range(count):
            self._check_end(start := end + 8)
            self._check_end(end := start + struct.unpack_from("<Q", data.data, end)[0])
            strings.append(data[start:end])
        return strings, end

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        if count > _MAX_TENSORS:
            raise ValueError(f"its header counts {count:,} tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self._is_in_header = False
        for field in fields:
            *_, axes, (kind,), (offset,) = field.parts
            name = repr(field.name[:100])
            if not 0 < len(axes) <= _MAX_AXES or not 0 < math.prod(axes.tolist()) < 2**48:
                raise ValueError(f"the tensor {name} has an impossible shape")
            if kind not in list(GGMLQuantizationType):
                raise UnsupportedModelError(
                    f"the tensor {name} in {self._path} has the unknown type {kind}"
                )
            self._check_end(int(start_offs) + int(offset))
        super()._build_tensors(int(start_offs), fields)
