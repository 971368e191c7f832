"""vLLM's CPU worker. Importing it puts our operations where vLLM looks for its compiled ones."""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip (it patches torch, so it is first)

import torch

from vllm_torchcpu.operations import OPERATIONS

for operation in OPERATIONS:
    setattr(torch.ops._C, operation.__name__, operation)


class TorchCpuWorker(CPUWorker):
    """Named in the config, so that each worker process imports this module."""
