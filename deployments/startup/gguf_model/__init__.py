"""Presents a GGUF file as a model's folder, which is what the rest of the server reads."""
