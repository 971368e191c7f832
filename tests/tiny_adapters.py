"""LoRA adapters with seeded random weights, made and run by PEFT."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.tiny_models import load_reference


def build_adapter(folder, model_dir, *, seed=0, spread=0.1, **config):
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    model = get_peft_model(load_reference(model_dir), LoraConfig(**defaults | config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # A new adapter's B is zero, so it would change nothing.
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0.0, spread, generator=generator)
    model.save_pretrained(folder)
    return folder


def load_adapted(model_dir, folder):
    return PeftModel.from_pretrained(load_reference(model_dir), folder).eval()
