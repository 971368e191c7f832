"""A real `serve run`, and what benchmarks and tests ask it over HTTP."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parent.parent
SERVE = Path(sys.executable).with_name("serve")


def free_port() -> int:
    """Keep below the ports that the kernel hands out: Ray would take one during a slow start."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition: Callable[[], Any], seconds: float = 60) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log_path: Path) -> None:
        self.process, self.port, self._log_path = process, port, log_path
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="none",
            max_retries=0,
            _strict_response_validation=True,
        )

    @property
    def log(self) -> str:
        return self._log_path.read_text()

    def is_ready(self) -> bool:
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def complete(self, prompt: object, max_tokens: int = 1, **fields: object) -> httpx.Response:
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body | fields)

    def replicas(self) -> Any:
        return self.http.get("/replicas").json()["replicas"]

    def samples(self) -> list[Sample]:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        """Sum a metric over all its series that have these labels. There must be some."""
        values = [
            sample.value
            for sample in self.samples()
            if sample.name == f"warmslot_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)

    def processes(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def ingresses(self) -> list[psutil.Process]:
        return [process for process in self.processes() if role(process) == "Ingress"]

    def wait_for_ingresses(self, count: int) -> None:
        """Wait until all know of each other. From then on, each request may reach any of them."""
        self.http.headers["connection"] = "close"
        links = count * (count - 1)
        wait_until(lambda: all(self.metric("sibling_ingresses") == links for _ in range(10)))

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        if self.process.poll() is not None:
            return
        children = self.processes()
        self.process.send_signal(how)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        for process in children:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()


def role(process: psutil.Process) -> str:
    """Return a Serve process's deployment. Ray adds the method that is running to its name."""
    with suppress(psutil.NoSuchProcess):
        return process.name().rpartition(":")[2].partition(".")[0]
    return ""


def cached_tokens(response: httpx.Response) -> int:
    return int(response.json()["usage"]["prompt_tokens_details"]["cached_tokens"])


@contextmanager
def run_server(
    command: Sequence[str | Path], port: int, env: dict[str, str] | None = None, cwd: Path = ROOT
) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=log,
            cwd=cwd,
            env=os.environ | (env or {}),
            # A shell's background job ignores SIGINT, and the server would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        server = Server(process, port, Path(log.name))
        try:
            wait_until(server.is_ready, 300)
            yield server
        finally:
            server.stop()
            logging.getLogger(__name__).info("%s", server.log)  # pytest shows it on a failure.


def local_command(**settings: object) -> list[str | Path]:
    arguments = [f"{key}={value}" for key, value in ({"model": MODEL} | settings).items()]
    return [SERVE, "run", "deployments.local:app", *arguments]


def serve_run(
    env: dict[str, str] | None = None, **settings: object
) -> AbstractContextManager[Server]:
    port = free_port()
    return run_server(local_command(port=port, **settings), port, env)
