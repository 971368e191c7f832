"""How many replicas the load calls for. Serve's own count sees pulls, and no request."""

from typing import Any

from ray.serve.config import AutoscalingContext


def replicas_for_load(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve applies the bounds and the delays."""
    requests = (context.aggregated_metrics or {}).get("requests")
    if not (requests and context.config):
        return context.target_num_replicas, {}
    return sum(requests.values()) / context.config.get_target_ongoing_requests(), {}
