"""Attention over the paged KV: in plain torch, or by a Triton kernel on a GPU."""
