# Qwen3-8B on every GPU, one replica each: serve run deployments/gpu.yaml
# The tiers suit a machine with up to eight H100s of 80 GB. docs/cluster.md has sizes for others.
proxy_location: Disabled # The ingresses listen themselves, on the head.

applications:
  - name: warmslot
    import_path: deployments.app:build
    runtime_env:
      env_vars:
        # Calls between replicas, and between ingresses, stay out of Ray's object store.
        RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
    args:
      host: 127.0.0.1 # Before you listen on another address, set a key: docs/security.md.
      port: 8000
      model: Qwen/Qwen3-8B
      engine: vllm
      device: cuda
      # A tier holds a copy of all that is above it, so it helps only by being larger.
      ram_cache: 128GiB # For each replica, and all pinned. Its GPU holds up to 65 GiB of KV.
      disk_cache: 2TiB # For each machine. Eight replicas hold 1 TiB in RAM.
      engine_args:
        gpu_memory_utilization: 0.98 # vLLM would leave no room for the tiers' copies.
