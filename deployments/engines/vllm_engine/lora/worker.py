"""Our part of LoRA in vLLM's workers, which import this before they load the model."""

from typing import Any

from vllm.lora import model_manager
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_supported_lora_modules


def _all_but_the_head(model: Any) -> list[str]:
    """vLLM's LoRA head expects one row for each request, but a prompt's logprobs take many.

    On a CPU that ends the engine, even if no adapter has a head. `lora_target_modules` could leave
    the head out too, but only by listing all that a retrained adapter may ever change.
    """
    return [name for name in get_supported_lora_modules(model) if name != "lm_head"]


model_manager.get_supported_lora_modules = _all_but_the_head


class AdapterTrials:
    """vLLM adds this to the bases of its worker's class."""

    model_runner: Any

    def try_adapter(self, name: str, number: int, path: str) -> tuple[str | None, list[str]]:
        """Load an adapter. Return the error, if any, and the modules that vLLM has no use for.

        vLLM's own `add_lora` raises. Its executor then leaves the other ranks' answers unread,
        and takes them for those to its next call.
        """
        try:
            self.model_runner.add_lora(LoRARequest(name, number, path))
            return None, _find_ignored(self.model_runner.lora_manager._adapter_manager, number)
        except Exception as error:
            return str(error) or type(error).__name__, []


def _find_ignored(manager: Any, number: int) -> list[str]:
    """vLLM checks only the last part of a module's name, and drops what matches no layer."""
    adapter = manager.get_adapter(number)
    applied = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
    for_images: tuple[str, ...] = ()
    if manager.supports_mm:
        for_images = (*manager.mm_mapping.tower_model, *manager.mm_mapping.connector)
    return [
        name
        for name, weights in adapter.loras.items()
        if id(weights) not in applied and not name.startswith(for_images)
    ]
