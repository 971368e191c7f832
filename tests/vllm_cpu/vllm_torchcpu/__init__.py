"""For tests only: runs vLLM's official wheel, which is built for CUDA, on a CPU.

Opt in with TORCHCPU_PLUGIN=1. The scheduler, prefix cache, events and connectors stay vLLM's own.
"""

import os


def register():
    if os.environ.get("TORCHCPU_PLUGIN") != "1":
        return None
    # Ray empties this for an actor without GPUs. vLLM would then expect Triton to work later.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        del os.environ["CUDA_VISIBLE_DEVICES"]
    return "vllm_torchcpu.platform.TorchCpuPlatform"
