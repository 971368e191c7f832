# From the repository's root: docker build -f deployments/kuberay/Dockerfile -t IMAGE .
# This file has not been through docker build.

# vLLM's own image has the CUDA compiler that some of its kernels need at start-up.
FROM vllm/vllm-openai:v0.34.0

# KubeRay's health probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml setup.py README.md /src/
COPY cache /src/cache
COPY router /src/router
COPY deployments /src/deployments
# Ray's version is the rayVersion of rayservice.yaml.
RUN python3 -m pip install --no-cache-dir '/src[vllm]' 'ray==2.61.0' && rm -rf /src

# Set here, the choice of gRPC reaches Serve's proxies as well as our deployments.
ENV RAY_SERVE_USE_GRPC_BY_DEFAULT=1 RAY_USAGE_STATS_ENABLED=0
# Bounds what a proxy holds for one client.
ENV RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=deployments.proxy.middlewares

# KubeRay supplies the command.
ENTRYPOINT []
