"""What `serve run` starts."""
