"""Which of a model's matrices an adapter's modules change."""

from collections import defaultdict
from dataclasses import dataclass

from deployments.models.architecture import Architecture, GatedDelta, Matrix
from deployments.models.peft_format import Module
from deployments.models.places import Rows

MAX_RANK = 1024  # as in the kernels' api.h


@dataclass(frozen=True, slots=True)
class Target:
    matrix: Matrix
    module: Module
    # The rows of B that the matrix has. It holds the same ones from safetensors and from GGUF.
    rows: Rows | None


def find_targets(arch: Architecture, modules: list[Module]) -> list[Target]:
    """One module may feed several matrices. Raise a `ValueError` for one that fits none."""
    matrices, targets = _adaptable(arch), []
    reordered = {
        matrix
        for each in arch.parts(GatedDelta)
        if each.cycles_keys and each.num_value_heads > each.num_key_heads
        for matrix in (each.qkv, each.gate, each.beta, each.alpha, each.output)
    }
    for module in modules:
        if module.name.startswith(arch.unused):
            continue
        if not (own := matrices.get(f"{module.name}.weight")):
            raise ValueError(f"this model has no {module.name} that the torch engine can adapt")
        if module.a.shape[0] > MAX_RANK:
            raise ValueError(f"the rank of {module.name} is above {MAX_RANK}")
        for matrix in own:
            place = matrix.places.safetensors[0]
            if module.shape != place.shape:
                raise ValueError(
                    f"it is for another model: its {module.name} has the shape {module.shape}, "
                    f"and not {place.shape}"
                )
            if matrix in reordered:
                raise ValueError(
                    f"GGUF files reorder the heads of {module.name}: serve the model's safetensors"
                )
            targets.append(Target(matrix, module, place.rows))
    return targets


def _adaptable(arch: Architecture) -> dict[str, list[Matrix]]:
    """Return, by its weight's name, each matrix by which all of a step's tokens are multiplied."""
    others = {arch.embedding, arch.head, arch.layer_inputs and arch.layer_inputs.embedding}
    experts = [layer.experts for layer in arch.layers if layer.experts]
    others |= {matrix for each in experts for matrix in (each.gate, each.up, each.down)}
    by_name = defaultdict(list)
    for matrix in arch.matrix_numbers:
        if matrix not in others:
            by_name[matrix.places.safetensors[0].name].append(matrix)
    return by_name
