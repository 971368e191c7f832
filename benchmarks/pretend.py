"""Servers whose engines only pretend to compute, and a coding agent's traffic for them."""

import json
import os
import random
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HOME
from tokenizers import Tokenizer

from benchmarks.random_model import write_model
from benchmarks.server import ROOT, SERVE, Server, free_port, local_command, run_server
from deployments import proxy
from deployments.startup.private_ray import ENVIRONMENT

Message = dict[str, str]

MAX_CONTEXT, MAX_RUNNING, MESSAGE_TOKENS = 131_072, 512, 500
SHAPE = {
    "model_type": "llama",
    "vocab_size": 49_152,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": MAX_CONTEXT,
}
SETTINGS = {
    "served_model_name": "pretend",
    "logits_processors": "pretend_engine:nothing",
    "replicas": 1,
    "threads": 1,
    "dtype": "float32",
    "kv_cache_tokens": 500_000,
    "ram_cache": "256MiB",  # twice as many tokens
    "max_running": MAX_RUNNING,
    "max_batch_tokens": 8192,
}
FRONTS = {  # what stands before the ingress on a cluster
    "proxy": {proxy.VARIABLE: "deployments.proxy.middlewares"},
    "haproxy": {"RAY_SERVE_ENABLE_HA_PROXY": "1"},
}


class Pretend:
    def __init__(self, folder: Path) -> None:
        """Write a tiny model with SmolLM2's tokenizer and template into an empty folder."""
        self.folder, self.model = folder, folder / "model"
        write_model(SHAPE, self.model)
        shutil.copy(ROOT / "benchmarks/pretend_engine.py", folder)
        self._tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))

    def serve(
        self, checkout: Path = ROOT, app: str = "", **settings: Any
    ) -> AbstractContextManager[Server]:
        port = free_port()
        command = local_command(**SETTINGS | {"model": self.model, "port": port} | settings)
        command[2] = app or command[2]
        return run_server(command, port, self._path(checkout), checkout)

    def serve_behind(self, front: str, **settings: object) -> AbstractContextManager[Server]:
        """Start from a Serve file, as on a cluster, but in a Ray of its own."""
        port, file = free_port(), self.folder / "serve.yaml"
        args = SETTINGS | {"model": str(self.model)} | settings
        application = {"name": "warmslot", "import_path": "deployments.app:build", "args": args}
        options = {"host": "127.0.0.1", "port": port}
        file.write_text(json.dumps({"http_options": options, "applications": [application]}))
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray looks for a cloud.
        private = {"RAY_ADDRESS": "local", "HOME": str(self.folder), "HF_HOME": HF_HOME}
        environment = ENVIRONMENT | private | FRONTS[front] | self._path(ROOT)
        return run_server([SERVE, "run", file], port, environment)

    def serve_vllm(self, program: Path) -> AbstractContextManager[Server]:
        """This engine does compute, but in a process of its own."""
        port = free_port()
        options = (
            f"--host 127.0.0.1 --port {port} --served-model-name pretend --dtype float32 "
            f"--max-num-seqs {MAX_RUNNING} --max-num-batched-tokens 1024 --enforce-eager "
            f"--kv-cache-memory-bytes {2**27} --block-size 16 --disable-uvicorn-access-log"
        )
        environment = {"TORCHCPU_PLUGIN": "1", "OMP_NUM_THREADS": "1", "VLLM_NO_USAGE_STATS": "1"}
        return run_server([program, "serve", self.model, *options.split()], port, environment)

    def texts(self, seed: int) -> Iterator[str]:
        """Yield pieces of Python's own library, each of `MESSAGE_TOKENS` tokens and each new."""
        rng, source = random.Random(seed), _source_code()
        while True:
            start = rng.randrange(len(source) - 10 * MESSAGE_TOKENS)
            tokens = self._tokenizer.encode(source[start : start + 10 * MESSAGE_TOKENS]).ids
            yield self._tokenizer.decode(tokens[:MESSAGE_TOKENS])

    def _path(self, checkout: Path) -> dict[str, str]:
        return {"PYTHONPATH": f"{checkout}{os.pathsep}{self.folder}"}


@cache
def _source_code() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(file.read_text(errors="replace") for file in files)


def history(texts: Iterator[str], num_tokens: int) -> list[Message]:
    roles = ["user", "assistant"] * (num_tokens // MESSAGE_TOKENS // 2)
    return [{"role": role, "content": next(texts)} for role in roles]


def chat_body(messages: list[Message], max_tokens: int, **fields: object) -> dict[str, Any]:
    answer = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
    return {"model": "pretend", "messages": messages, **answer, **fields}
