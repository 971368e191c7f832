"""The KV connector, which copies chunks between vLLM's cache and the replica's tiers."""
