"""What the model asks of an attention back end."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from deployments.engines.torch_engine.batch import Batch, Placed
from deployments.engines.torch_engine.kv import PagedKV


class Plan(Protocol):
    def run(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Attend, once the layer's KV is written. A sink is the score of a key with no value.

        [tokens, kv heads, group, head size] -> [tokens, heads * head size]
        """
        ...


class Backend(Protocol):
    def plan(self, batch: Batch, spans: Sequence[Placed], kv: PagedKV, window: int | None) -> Plan:
        """Prepare a step for all layers with this window.

        `spans` places the queries. It is `batch.spans`, or `batch.outputs()`.
        """
        ...
