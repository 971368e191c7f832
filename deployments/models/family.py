"""What a family's file gives the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from deployments.models.architecture import Architecture

Config = Any  # transformers' config of a model's text part
Value = TypeVar("Value", int, float, str, bool)


class GgufSettings(Protocol):
    """A GGUF file's settings, by their keys less the architecture's name."""

    architecture: str
    num_layers: int
    vocab_size: int

    def has_tensor(self, name: str) -> bool: ...

    def get(self, key: str, kind: type[Value], default: Value = ...) -> Value: ...

    def size(self, key: str, default: int = ...) -> int:
        """Return a whole number that must be positive."""
        ...

    def positive(self, key: str, default: float = ...) -> float: ...

    def by_layer(self, key: str, kind: type[Value]) -> list[Value] | None:
        """Return a value for each layer, whether the file has a list or one for all."""
        ...

    def sizes(self, key: str) -> list[int]:
        """Return a positive whole number for each layer."""
        ...

    def pattern(self, period: int) -> list[bool]:
        """Say which layers have a window: by default, all but the last of each period."""
        ...

    def rope(self, truncates: bool = True) -> dict[str, Any]:
        """Return `rope_parameters`. Older files do not say whether YaRN `truncates` its range."""
        ...


@dataclass(frozen=True)
class Family:
    name: str
    # transformers' class for each `model_type`, also those that wrap the text model with others.
    classes: Mapping[str, str]
    describe: Callable[[Config], Architecture]
    gguf_types: Mapping[str, str]  # the `model_type` for each `general.architecture`
    # What a config.json would say beyond the sizes that all families have.
    read_gguf: Callable[[GgufSettings], dict[str, Any]]
