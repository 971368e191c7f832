"""A compiled forward pass for CPUs: 16-bit or quantised weights, float16 KV, and float32 sums."""
