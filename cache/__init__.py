"""What KV exists, and where."""
