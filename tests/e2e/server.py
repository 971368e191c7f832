"""A real `serve run`, and what tests ask it over HTTP."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.resources import MODEL, ROOT

SERVE = Path(sys.executable).with_name("serve")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, process, port, log_path):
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
    def log(self):
        return self._log_path.read_text()

    def is_ready(self):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def complete(self, prompt, max_tokens=1, **fields):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        return self.http.post("/v1/completions", json=body | fields)

    def replicas(self):
        return self.http.get("/replicas").json()["replicas"]

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """Sum a metric over all its series that have these labels. There must be some."""
        values = [
            sample.value
            for sample in self.samples()
            if sample.name == f"warmslot_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, f"no series {name} {labels}"
        return sum(values)

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self, how=signal.SIGINT):
        if self.process.poll() is not None:
            return
        children = self.processes()
        self.process.send_signal(how)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        for process in [self.process, *children]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@contextmanager
def run_server(command, port, env=None, cwd=ROOT):
    with tempfile.NamedTemporaryFile("w", suffix=".log") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=cwd, env=os.environ | (env or {})
        )
        server = Server(process, port, Path(log.name))
        try:
            wait_until(server.is_ready, 300)
            yield server
        finally:
            server.stop()
            print(server.log)  # Shown if the test failed.


def local_command(serve=SERVE, **settings):
    arguments = [f"{key}={value}" for key, value in ({"model": MODEL} | settings).items()]
    return [serve, "run", "deployments.local:app", *arguments]


def serve_run(env=None, **settings):
    port = free_port()
    return run_server(local_command(port=port, **settings), port, env)
