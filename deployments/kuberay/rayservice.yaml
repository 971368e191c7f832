# Qwen3-8B on two pods with one GPU each. It needs KubeRay 1.6 or newer; see docs/cluster.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmslot
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0 # Kubernetes reaches the pods by their own addresses.
      port: 8000
    applications:
      - name: warmslot
        import_path: deployments.app:build
        args:
          model: Qwen/Qwen3-8B
          engine: vllm
          device: cuda
          replicas: 2 # The default counts GPUs, which may not have joined yet.
          max_context: 16384
          ram_cache: 16GiB
          disk_cache: 100GiB
          disk_cache_dir: /var/cache/warmslot
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token # Ray does not start without a token, and this has KubeRay make one.
    headGroupSpec:
      rayStartParams:
        num-gpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/warmslot:0.1.0
              envFrom: &keys # WARMSLOT_API_KEY, and WARMSLOT_ADMIN_KEY if you want one.
                - secretRef: { name: warmslot-keys }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                limits: { cpu: 4, memory: 16Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                envFrom: *keys
                resources:
                  # Memory holds ram_cache as well as vLLM and Ray.
                  limits: { cpu: 8, memory: 48Gi, nvidia.com/gpu: 1 }
                volumeMounts:
                  - { name: kv, mountPath: /var/cache/warmslot }
            volumes:
              - name: kv
                emptyDir: { sizeLimit: 110Gi }
