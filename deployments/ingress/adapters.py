"""Follows a model's LoRA adapters, which may be retrained while the server runs."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path

from deployments.config import Settings
from deployments.protocol import Adapter
from deployments.startup.adapters import adapter_folder, read_adapter

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 2


class AdapterFolders:
    def __init__(self, settings: Settings, model_dir: Path) -> None:
        """One that cannot be read just now must not keep an ingress from restarting."""
        self._settings, self._model_dir = settings, model_dir
        # Replicas refuse a digest that is not their folder's, and say why.
        self.adapters = {name: Adapter(name, "unread", 0) for name in settings.lora_adapters}
        self._stamps: dict[str, object] = {}
        self.refresh()

    async def follow(self) -> None:
        while self.adapters:
            await asyncio.sleep(_CHECK_SECONDS)
            await asyncio.to_thread(self.refresh)

    def refresh(self) -> None:
        for name in self.adapters:
            if (stamp := _stamp(adapter_folder(self._settings, name))) != self._stamps.get(name):
                self._stamps[name] = stamp
                try:
                    self.adapters[name] = read_adapter(self._settings, name, self._model_dir)
                except ValueError as error:
                    logger.warning("%s. It is served only where it is still loaded.", error)


def _stamp(folder: Path) -> object:
    """Return something that changes whenever one of its files does."""
    with suppress(OSError):
        found = [file.stat() for file in sorted(folder.glob("adapter_*"))]
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]
    return ()
