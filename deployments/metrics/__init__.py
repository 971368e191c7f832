"""The Prometheus metrics. docs/metrics.md describes each."""
