"""A real Prometheus that scrapes a server of two replicas."""

import math
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import yaml

from benchmarks.server import free_port, wait_until
from tests.dashboards.prometheus import FOLDER, program


@contextmanager
def prometheus(server, folder):
    """The committed configuration, quicker, and scraping twice as it would with two ingresses."""
    config = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(FOLDER / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [
        {"targets": [f"127.0.0.1:{server.port}"], "labels": {"instance": name}} for name in "ab"
    ]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
    command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            with httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as http:
                wait_until(lambda: is_ready(http))
                yield http
        finally:
            process.kill()


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/-/ready").is_success


def ask(http, path, **parameters):
    reply = http.get(f"/api/v1/{path}", params=parameters).json()
    assert reply["status"] == "success", (parameters, reply)
    return reply["data"]


def values(http, query, at=None):
    series = ask(http, "query", query=query, time=at or time.time())["result"]
    return [value for one in series if math.isfinite(value := float(one["value"][1]))]


def next_scrape(http):
    """Wait until both targets have been scraped anew, and give a time at which that holds."""
    query = f"timestamp(warmslot_replica_up) > {time.time()} and warmslot_replica_up == 1"

    def scraped():
        at = time.time() - 1  # Past the timeout, so no scrape under way can change the answer.
        return len(values(http, query, at)) == 4 and at

    return wait_until(scraped)
