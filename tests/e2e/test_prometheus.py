"""A real Prometheus scrapes a real server, and answers the dashboard's queries."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dashboards.prometheus import TEAM_PANELS, VARIABLES, choose, promtool, queries
from tests.e2e.prompts import prompt
from tests.e2e.scraping import ask, next_scrape, prometheus, values

# Both engines give the same metrics, so one is enough.
pytestmark = pytest.mark.parametrize("either_server", ["torch"], indirect=True)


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
