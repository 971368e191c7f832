"""Measurements against baselines. See docs/performance.md."""
