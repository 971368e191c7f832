"""Adds adapters' low-rank updates to the products of plain torch, each to its own tokens."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from torch import Tensor

from deployments.engines.torch_engine.adapter_files import LowRank
from deployments.engines.torch_engine.batch import Placed, adapter_runs
from deployments.engines.torch_engine.model.linear import Linear
from deployments.models.architecture import Architecture, Matrix

Updates = dict[int, LowRank]  # by the number of the matrix


class Adapting:
    """Knows which rows of the current step have which adapter."""

    def __init__(self, arch: Architecture) -> None:
        self._numbers = arch.matrix_numbers
        self._runs: list[tuple[slice, Updates]] = []

    def follow(self, spans: Sequence[Placed], adapters: Mapping[str, Updates]) -> None:
        self._runs = [
            (slice(run.first, run.end), adapters[run.digest])
            for run in adapter_runs(spans)
            if run.digest
        ]

    def wrap(self, linear: Linear, specs: Sequence[Matrix]) -> Linear:
        """The outputs of `linear` are those of the matrices, side by side."""
        ends = accumulate(spec.outputs for spec in specs)
        columns = [
            (self._numbers[spec], slice(end - spec.outputs, end))
            for spec, end in zip(specs, ends, strict=True)
        ]

        def adapted(x: Tensor) -> Tensor:
            y = linear(x)
            for rows, updates in self._runs:
                for number, own in columns:
                    if update := updates.get(number):
                        y[rows, own].addmm_(x[rows] @ update.a.T, update.b.T)
            return y

        return adapted
