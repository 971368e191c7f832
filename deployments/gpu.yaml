# Qwen3-8B on every GPU, one replica each: serve run deployments/gpu.yaml
# docs/cluster.md says what to change.
http_options:
  host: 127.0.0.1 # Serve's default is every address, so set a key first: docs/security.md.
  port: 8000

applications:
  - name: warmslot
    import_path: deployments.app:build
    runtime_env:
      env_vars:
        # Cheaper streams, and a generation ends when the ingress that asked for it dies.
        RAY_SERVE_USE_GRPC_BY_DEFAULT: "1"
    args:
      model: Qwen/Qwen3-8B
      engine: vllm
      device: cuda
      max_context: 16384
      ram_cache: 16GiB # For each replica.
      disk_cache: 100GiB # For each machine.
