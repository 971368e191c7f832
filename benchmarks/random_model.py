"""Write a model with random weights in a real shape, for llama.cpp's converter.

python -m benchmarks.random_model SHAPE FOLDER

It gets SmolLM2's tokenizer and template, with unused words up to the real size of the vocabulary.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deployments.config import Settings
from deployments.startup.model_files import fetch_model

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "gemma3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
    # Qwen3-30B-A3B with half its width, half its experts, and a sixth of its layers
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 384,
        "norm_topk_prob": True,
    },
}


def write_tokenizer(folder: Path, size: int) -> None:
    source = fetch_model(Settings(model=TOKENIZER), weights=False)
    shutil.copy(source / "tokenizer_config.json", folder)
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words |= {f"unused{token}": token for token in range(len(words), size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_model(shape: dict[str, Any], folder: Path) -> None:
    tokens: dict[str, Any] = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = AutoConfig.for_model(**shape, **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    auto: Any = AutoModelForCausalLM
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, config.vocab_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_model(SHAPES[args.shape], args.folder)


if __name__ == "__main__":
    main()
