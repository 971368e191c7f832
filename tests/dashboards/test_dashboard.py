import json
import re
from itertools import product

import jsonschema
import yaml

from tests.dashboards.prometheus import DASHBOARD, FOLDER, PANELS, VARIABLES, promtool, queries
from tests.resources import ROOT, public_data


def test_the_committed_json_is_what_the_generator_writes():
    from dashboards.generate import OUTPUT, render  # vLLM's environment lacks the SDK.

    assert OUTPUT.read_text() == render(), "run `make dashboard`"


def test_the_json_fits_grafanas_schema():
    schema = json.loads(public_data("grafana/dashboard.jsonschema.json").read_text())
    jsonschema.validate(DASHBOARD, schema)


def test_panels_fit_the_grid_without_overlap():
    cells = [
        cell
        for at in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(cells) == len(set(cells))
    assert {x for x, _ in cells} == set(range(24))


def test_the_first_screen_shows_health_and_the_cache():
    first = {
        panel["title"] for panel in PANELS if panel["gridPos"]["y"] + panel["gridPos"]["h"] <= 20
    }
    assert first >= {"Hit rate", "Time to first token", "Misses by cause", "Evictions"}
    assert first >= {"Single-token saves", "Short saves", "Replicas missing"}


def test_each_panel_has_a_unit_a_sentence_and_the_chosen_data_source():
    assert list(VARIABLES) == ["datasource", "job", "replica"]
    assert len(queries()) == len({panel["id"] for panel in PANELS}) == len(PANELS)
    for panel in PANELS:
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["description"].endswith(".")
        assert panel["datasource"]["uid"] == "${datasource}"


def test_queries_and_alerts_use_documented_metrics_and_invent_no_data():
    documented = re.findall(r"^\| `(\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    text = json.dumps(DASHBOARD) + (FOLDER / "alerts.yaml").read_text()
    used = re.findall(r"warmslot_(\w+?)(?:_bucket|_sum|_count)?\b", text)
    assert used and set(used) <= set(documented)
    assert "vector(" not in text


def test_two_ingresses_count_replicas_and_their_shared_folder_once(tmp_path):
    series = {}
    for ingress, replica in product("12", "ab"):
        target = f'job="warmslot", instance="{ingress}"'
        labels = f'{target}, replica="{replica}", tier="disk"'
        series[f"warmslot_kv_tier_bytes{{{labels}}}"] = "500x5"  # Its half of the folder.
        series[f"warmslot_kv_evictions_total{{{labels}}}"] = "0+60x5"
        series[f'warmslot_requests_total{{{target}, ingress="{ingress}", status="200"}}'] = "0+60x5"
    expected = {
        "Tier size": {"labels": '{tier="disk"}', "value": 1000},
        "Evictions": {"labels": '{tier="disk"}', "value": 2},
        "Requests": {"labels": '{status="200"}', "value": 2},
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": queries(window="4m")[title][0], "eval_time": "5m", "exp_samples": [sample]}
            for title, sample in expected.items()
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "test.yaml")
