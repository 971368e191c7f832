"""Tiny models with seeded random weights, saved as transformers saves real ones."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def build_tiny_model(folder, model_type="llama", *, seed=0, max_shard_size="1GB", **config):
    """Write a config and weights, but no tokenizer, and return the folder."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        # The usual zero biases, unit norms and near-flat attention would hide mistakes.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
