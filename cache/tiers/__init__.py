"""KV outside the device: whole chunks in RAM and on disk."""
