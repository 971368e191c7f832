"""LoRA adapters on vLLM."""
