"""Replaying traffic: through a simulated cluster, or against a live server."""
