"""The settings: one flat model, the same for `key=value` and YAML `args`."""

import json
import math
import os
import secrets
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from cache.hashing import BlockHasher, HashName
from cache.options import CacheOptions
from cache.tiers.store import TierLimits

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=10**7)]
Size = Annotated[ByteSize, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]
Port = Annotated[int, Field(ge=1, le=65535)]

API_KEY, ADMIN_KEY, TEAMS_FILE = "WARMSLOT_API_KEY", "WARMSLOT_ADMIN_KEY", "WARMSLOT_TEAMS_FILE"

_PARALLEL_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
)


class StartupError(Exception):
    """The server cannot start, for a reason that the message puts in the user's terms."""


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "warmslot").expanduser().absolute()


class Neighbours(NamedTuple):
    """What the replicas of a server's other models take of its CPUs."""

    set_threads: int = 0  # in all
    without_threads: int = 0  # replicas that take a share of the cores
    without_kv_size: int = 0  # replicas that take a share of the memory


class Settings(BaseModel):
    """docs/settings.md says what each means."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    model: Name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    models: list[dict[str, Any]] = []
    revision: Name | None = None
    served_model_name: Name | None = None
    model_aliases: list[Name] = []
    chat_template: Name | None = None
    response_template: Name | None = None
    special_tokens_in_messages: bool = False
    sort_tools: bool = False
    engine: Literal["auto", "torch", "vllm"] = "auto"
    engine_args: dict[str, Any] = {}
    logits_processors: list[Name] = []
    lora_adapters: dict[Name, Name] = {}  # the folder of each, by its name
    max_loras: Count = 8
    replicas: Count | None = None
    threads: Count | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Literal["q8_0", "q4_0"] | None = None
    kv_cache_tokens: Count | None = None
    max_context: Annotated[int, Field(ge=2)] | None = None
    block_size: Count = 16
    prefix_hash: HashName = "sha256"
    max_running: Count = 64
    max_batch_tokens: Count | None = None
    batching: Literal["continuous", "static"] = "continuous"
    speculation: bool = True
    slots: Annotated[int, Field(ge=0, le=65536)] = 256
    slot_prompt_similarity: Share = 0.5
    chunk_size: Count = 256
    ram_cache: Size = ByteSize(2**30)
    disk_cache: Size = ByteSize(0)
    disk_cache_dir: Name | None = None
    cache_ram_similarity: Share = 0.5
    cache_control_share: Share = CacheOptions.cache_control_share
    prefill_ahead: bool = True
    routing: Literal["warmslot", "round-robin"] = "warmslot"
    max_queued: Count = 512
    max_hold_s: Annotated[float, Field(ge=0, le=10**7)] = 120
    request_memory: Annotated[ByteSize, Field(ge=2**20)] | None = None
    response_store: Size = ByteSize(256 * 2**20)
    request_timeout_s: Seconds = 3600
    send_timeout_s: Seconds = 60
    stall_timeout_s: Seconds = 300
    drain_timeout_s: Seconds = 60
    max_replicas: Count | None = None
    target_requests: Count | None = None
    scale_up_delay_s: Seconds = 20
    scale_down_delay_s: Seconds = 300
    host: Name = "127.0.0.1"
    port: Port | None = None
    ingresses: Count = 1  # unless there are many GPUs
    token_cache: Size = ByteSize(128 * 2**20)
    log_requests: bool = True
    request_log: Name | None = None
    record_trace: Name | None = None
    # Not a setting: it is in no dump, and goes only where copies of these settings go.
    _trace_key: bytes = b""
    _outline_key: bytes = b""
    _key_variables: tuple[str, ...] = ()
    _pool: str = ""
    _neighbours: Neighbours = Neighbours()

    @property
    def pool(self) -> str:
        """For one of `models`, its name as a folder or a deployment can have it."""
        return self._pool

    @property
    def neighbours(self) -> Neighbours:
        return self._neighbours

    def in_pool(self, pool: str, neighbours: Neighbours | None = None) -> Self:
        copy = self.model_copy()
        copy._pool, copy._neighbours = pool, neighbours or Neighbours()
        return copy

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas or 1

    @property
    def key_variables(self) -> tuple[str, ...]:
        """The names of the keys that were set where these settings were read."""
        return self._key_variables

    @property
    def runs_model_code(self) -> bool:
        return self.engine == "vllm" and self.engine_args.get("trust_remote_code") is True

    @property
    def trace_key(self) -> bytes:
        return self._trace_key

    @property
    def outline_key(self) -> bytes:
        return self._outline_key

    @property
    def cache_options(self) -> CacheOptions:
        return CacheOptions(
            self.chunk_size,
            self.slots,
            self.slot_prompt_similarity,
            self.cache_ram_similarity,
            self.cache_control_share,
            self.most_replicas,
        )

    @property
    def tier_limits(self) -> TierLimits:
        folder = Path(self.disk_cache_dir or cache_home()).expanduser().absolute()
        return TierLimits(self.ram_cache, self.disk_cache, folder)

    @property
    def hasher(self) -> BlockHasher:
        return BlockHasher(self.block_size, self.prefix_hash)

    @property
    def num_workers(self) -> int:
        """The GPUs that one replica takes."""
        return int(math.prod(self.engine_args.get(name, 1) for name in _PARALLEL_SIZES))

    @property
    def public_name(self) -> str:
        return self.served_model_name or self.model

    @model_validator(mode="before")
    @classmethod
    def _read_as_typed(cls, args: dict[str, Any]) -> dict[str, Any]:
        """Take an empty value for the default, and never YAML's `yes` or `on` for the number 1."""
        fields = cls.model_fields
        for key, value in args.items():
            if value is True and key in fields and fields[key].annotation is not bool:
                raise ValueError(f"bad setting {key}: it needs a value, and is not a switch")
        return {
            key: value.strip() if isinstance(value, str) else value
            for key, value in args.items()
            if value is not None or key not in fields
        }

    @field_validator(
        "engine",
        "routing",
        "device",
        "dtype",
        "quantization",
        "prefix_hash",
        "batching",
        mode="before",
    )
    @classmethod
    def _ignore_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_validator("logits_processors", "model_aliases", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value or []

    @field_validator("models", mode="before")
    @classmethod
    def _read_models(cls, value: object) -> object:
        """Take JSON from a command line, and a bare name for a model without settings."""
        if isinstance(value, str):
            value = json.loads(value) if value.startswith("[") else value.replace(",", " ").split()
        if not isinstance(value, list):
            raise ValueError("must be a list, with a mapping of settings for each model")
        return [{"model": each} if isinstance(each, str) else each for each in value]

    @field_validator("lora_adapters", mode="before")
    @classmethod
    def _read_adapters(cls, value: object) -> object:
        """Take JSON or `name=folder` from a command line."""
        if isinstance(value, str):
            value = json.loads(value) if value.startswith(("{", "[")) else value.split(",")
        if not isinstance(value, list):
            return value
        pairs = [str(each).partition("=") for each in value if str(each).strip()]
        adapters = {name.strip(): folder.strip() for name, _, folder in pairs}
        if len(adapters) < len(pairs) or not all(adapters.values()):
            raise ValueError("give each adapter a name of its own, as name=folder")
        return adapters

    @field_validator("engine_args", mode="before")
    @classmethod
    def _read_engine_args(cls, value: object) -> object:
        """Take JSON from a command line, and vLLM's names with dashes as well."""
        value = json.loads(value) if isinstance(value, str) else value or {}
        if not isinstance(value, dict):
            return value
        arguments = {str(key).lstrip("-").replace("-", "_"): item for key, item in value.items()}
        for name in _PARALLEL_SIZES:
            if not isinstance(size := arguments.get(name, 1), int) or size < 1:
                raise ValueError(f"{name} must be a whole number from 1")
        if not isinstance(arguments.get("trust_remote_code", False), bool):  # "no" would be true.
            raise ValueError("trust_remote_code must be true or false")
        return arguments

    @field_validator("block_size")
    @classmethod
    def _power_of_two(cls, value: int) -> int:
        if value & (value - 1):
            raise ValueError("must be a power of two")
        return value

    @model_validator(mode="after")
    def _draw_keys(self) -> Self:
        self._outline_key = secrets.token_bytes(32)
        if self.record_trace:
            self._trace_key = secrets.token_bytes(32)
        return self

    @model_validator(mode="after")
    def _note_keys(self) -> Self:
        names = API_KEY, ADMIN_KEY, TEAMS_FILE
        self._key_variables = tuple(name for name in names if name in os.environ)
        return self

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.max_replicas and self.max_replicas < (self.replicas or 1):
            raise ValueError("max_replicas is below replicas")
        if "host" in self.model_fields_set and not self.port:
            raise ValueError("host needs port. Behind Serve's proxy, use http_options instead")
        if self.chunk_size % self.block_size:
            raise ValueError(f"chunk_size must be a multiple of block_size, {self.block_size}")
        if self.kv_cache_tokens is not None:
            usable = self.kv_cache_tokens // self.block_size * self.block_size
            if usable < 2:
                raise ValueError(f"kv_cache_tokens holds no block of {self.block_size} tokens")
            if (self.max_context or 0) > usable:
                raise ValueError(f"max_context is above the {usable} tokens of kv_cache_tokens")
        return self


class LocalSettings(Settings):
    port: Port = 8000
    config: Name | None = None


AnySettings = TypeVar("AnySettings", bound=Settings)


def parse_settings(kind: type[AnySettings], args: Mapping[str, Any]) -> AnySettings:
    try:
        return kind.model_validate(dict(args))
    except ValidationError as error:
        raise StartupError("; ".join(_explain(kind, e) for e in error.errors())) from None


def _explain(kind: type[Settings], error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return message
    key = str(error["loc"][0])
    if error["type"] != "extra_forbidden":
        return f"bad setting {key}={error['input']!r}: {message}"
    near = get_close_matches(key.lower(), kind.model_fields, n=1)
    return f"unknown setting {key!r}" + (f": did you mean {near[0]!r}?" if near else "")
