"""The Llama family in plain torch, which runs on any device."""
