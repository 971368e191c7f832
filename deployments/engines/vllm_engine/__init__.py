"""vLLM behind our `Engine` interface."""
