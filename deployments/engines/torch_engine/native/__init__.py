"""A compiled forward pass for x86 CPUs: 16-bit weights and KV, and float32 sums."""
