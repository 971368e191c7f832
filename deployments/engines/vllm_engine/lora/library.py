"""The adapters that a replica has handed to vLLM, each as a private copy of one version.

vLLM reads an adapter's folder in the middle of a step, whenever it has evicted the weights, and
any error there ends its engine. So it is given only folders that never change, and that its
workers have loaded once on trial.
"""

import asyncio
import json
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from vllm.lora.request import LoRARequest

from deployments.config import Settings
from deployments.engines.vllm_engine.lora.limits import find_problem
from deployments.models.peft_format import parse_config
from deployments.protocol import Adapter, EngineError
from deployments.startup.adapters import CONFIG, WEIGHTS, adapter_folder, digest_of
from deployments.startup.text_files import read_text

# Of each name. An ingress may not have seen the newest yet, and an answer may be resumed here.
_VERSIONS_KEPT = 2


@dataclass(frozen=True)
class _Version:
    name: str
    lora: LoRARequest


class AdapterLibrary:
    """Use it on one event loop. Its tables go by digest."""

    def __init__(self, llm: Any, settings: Settings, copies: Path) -> None:
        self._llm, self._settings, self._copies = llm, settings, copies
        self._versions: dict[str, _Version] = {}  # the least recently used first
        self._refusals: dict[str, str] = {}
        self._users = Counter[str]()
        self._numbers = count(1)
        self._changing = asyncio.Lock()
        self.loaded: frozenset[str] = frozenset()  # vLLM does not report these, so we follow them

    @asynccontextmanager
    async def use(self, adapter: Adapter | None) -> AsyncIterator[LoRARequest | None]:
        """Keep an adapter's copy for as long as vLLM has a request for it."""
        if adapter is None:
            yield None
            return
        if adapter.name not in self._settings.lora_adapters:
            raise EngineError(f"This replica has no adapter named {adapter.name!r}.")
        digest = adapter.digest
        self._users[digest] += 1
        try:
            if digest not in self._versions:
                # A client that leaves must not stop it between the copy and vLLM's answer.
                await asyncio.shield(self._add(adapter))
            self._touch(digest)
            yield self._versions[digest].lora
        finally:
            self._users -= Counter([digest])
            self._touch(digest)

    async def _add(self, adapter: Adapter) -> None:
        async with self._changing:
            if adapter.digest in self._versions:
                return
            if adapter.digest not in self._refusals:
                await self._try(adapter)
            if problem := self._refusals.get(adapter.digest):
                raise EngineError(f"vLLM cannot serve adapter {adapter.name!r}: {problem}")
            await self._drop_old_versions(adapter.name)

    async def _try(self, adapter: Adapter) -> None:
        digest, copy = adapter.digest, self._copies / adapter.digest
        # vLLM's own hashes take in the name and the path, so both follow the digest, as ours do.
        lora = LoRARequest(digest, next(self._numbers), str(copy))
        try:
            await asyncio.to_thread(self._copy, adapter, copy)
            rank = self._llm.vllm_config.lora_config.max_lora_rank
            problem = await asyncio.to_thread(find_problem, copy, rank)
            if problem := problem or await self._load_on_workers(lora):
                self._refusals[digest] = problem
            else:
                self._versions[digest] = _Version(adapter.name, lora)
        finally:
            if digest not in self._versions:
                await asyncio.to_thread(shutil.rmtree, copy, ignore_errors=True)

    def _copy(self, adapter: Adapter, copy: Path) -> None:
        """The digest is that of the copy, since the folder may change at any moment."""
        name, folder = adapter.name, adapter_folder(self._settings, adapter.name)
        try:
            copy.mkdir(parents=True)
            config = read_text(folder / CONFIG)
            with shutil.copyfile(folder / WEIGHTS, copy / WEIGHTS).open("rb") as weights:
                digest = digest_of(config, weights)
            # vLLM reads only plain JSON, and lacks PEFT's defaults.
            (copy / CONFIG).write_text(json.dumps({"target_modules": []} | parse_config(config)))
        except OSError as error:
            raise EngineError(f"Adapter {name!r} could not be copied: {error.strerror}.") from None
        except ValueError:  # The ingress gives no digest for such a config.
            digest = None
        if digest != adapter.digest:
            raise EngineError(f"Adapter {name!r} has changed since it was read, or is damaged.")

    async def _load_on_workers(self, lora: LoRARequest) -> str | None:
        """Return why they could not, if so."""
        arguments = lora.lora_name, lora.lora_int_id, lora.lora_path
        trials = await self._llm.collective_rpc("try_adapter", args=arguments)
        errors, ignored = zip(*trials, strict=True)
        problem: str | None = next(filter(None, errors), None)
        # In a pipeline, each rank ignores the layers of the others.
        if not problem and (by_all := set.intersection(*map(set, ignored))):
            problem = f"it would ignore the weights for {min(by_all)}"
        if problem:
            await self._llm.remove_lora(lora.lora_int_id)
        return problem and problem.replace(lora.lora_path, "its folder")

    async def _drop_old_versions(self, name: str) -> None:
        of_name = [digest for digest, version in self._versions.items() if version.name == name]
        for digest in of_name[:-_VERSIONS_KEPT]:
            if digest in self._users:
                continue
            lora = self._versions.pop(digest).lora
            self.loaded -= {digest}
            # The workers answer this after every step that may still read the copy.
            await self._llm.remove_lora(lora.lora_int_id)
            await asyncio.to_thread(shutil.rmtree, lora.lora_path, ignore_errors=True)

    def _touch(self, digest: str) -> None:
        """vLLM evicts the adapter that has gone longest without a step."""
        if version := self._versions.pop(digest, None):
            self._versions[digest] = version
            in_use_last = sorted(self._versions, key=self._users.__contains__)
            self.loaded = frozenset(in_use_last[-self._llm.vllm_config.lora_config.max_cpu_loras :])
