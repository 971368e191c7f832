"""A real Prometheus scrapes a real server, and answers the dashboard's queries."""

import math
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from benchmarks.server import free_port, wait_until
from tests.dashboards.prometheus import (
    FOLDER,
    TEAM_PANELS,
    VARIABLES,
    choose,
    program,
    promtool,
    queries,
)
from tests.e2e.prompts import prompt

# Both engines give the same metrics, so one is enough.
pytestmark = pytest.mark.parametrize("either_server", ["torch"], indirect=True)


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


def options(http, variable, job=""):
    query = VARIABLES[variable]["query"].replace("$job", job).replace("$model", choose([]))
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
    return ask(http, f"label/{label}/values", **{"match[]": series})


def test_every_query_of_the_dashboard_has_data_with_default_variables(empty_server, tmp_path):
    server = empty_server
    with prometheus(server, tmp_path) as http:
        next_scrape(http)
        # More blocks than the two devices hold, and then a hit.
        prompts = [prompt(number, 290) for number in (*range(8), 7)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda tokens: server.complete(tokens, 2).raise_for_status(), prompts))
        server.complete(prompts[-1], 2).raise_for_status()
        at = next_scrape(http)

        [job] = options(http, "job")
        replicas = options(http, "replica", job)
        assert set(replicas) == {replica["id"] for replica in server.replicas()}
        shown = {
            title: [values(http, query, at) for query in panel]
            for title, panel in queries(job, window="5m").items()
        }
        empty = [title for title, answers in shown.items() if not all(answers)]
        assert empty == ["Time held", *TEAM_PANELS]  # This server has no teams.
        # Nothing was held, so its series are there but have no percentile.
        assert all(ask(http, "query", query=q)["result"] for q in queries(job)["Time held"])
        assert shown["Replicas missing"] == shown["Single-token saves"] == [[0]]
        assert shown["Short saves"] == [[0]]
        assert 0 < shown["Hit rate"][0][0] < 1
        assert sum(shown["Evictions"][0]) > 0
        assert shown["Tokens in a save"] == [[pytest.approx(32, rel=0.2)]]
        assert sum(shown["Device blocks"][0]) == 2 * 64
        [of_one] = queries(job, replicas[0])["Device blocks"]
        assert sum(values(http, of_one, at)) == 64

        [model] = options(http, "model", job)
        for title, panel in queries(job, window="5m", models=[model]).items():
            assert [len(values(http, q, at)) for q in panel] == list(map(len, shown[title])), title

        [group] = ask(http, "rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
        assert "firing" not in {rule["state"] for rule in group["rules"]}


def test_promtool_accepts_the_metrics(either_server):
    page = either_server.http.get("/metrics").raise_for_status().text
    assert "warmslot_missed_tokens_total" in page
    promtool("check", "metrics", text=page)
