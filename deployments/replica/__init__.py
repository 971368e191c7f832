"""The process that runs one engine and keeps its KV."""
