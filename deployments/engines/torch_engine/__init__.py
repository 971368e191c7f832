"""Our own engine for the Llama family, on CPU and CUDA."""
