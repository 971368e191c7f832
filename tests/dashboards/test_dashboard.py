import json
import re
from itertools import product

import jsonschema

from tests.dashboards.prometheus import DASHBOARD, FOLDER, PANELS, VARIABLES, queries, run_cases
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
    assert list(VARIABLES) == ["datasource", "job", "model", "replica"]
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
    checks = [
        {"expr": queries(window="4m")[title][0], "eval_time": "5m", "exp_samples": [sample]}
        for title, sample in expected.items()
    ]
    run_cases(tmp_path, series, promql_expr_test=checks)


# As a regular expression, the first name would match the second and not itself.
BIG, SMALL = "org/big-1.5+", "org/big-105"


def expect(title, samples, models=()):
    """`samples` has the value for each set of labels."""
    return {
        "expr": f"round({queries(window='4m', models=models)[title][0]}, 1 / 1024)",
        "eval_time": "5m",
        "exp_samples": [{"labels": f"{{{labels}}}", "value": v} for labels, v in samples.items()],
    }


def scraped_twice(rows):
    """A row has a metric, a model, more labels, and values. The process follows from the labels."""
    return {
        f'warmslot_{name}{{job="warmslot", instance="{target}", model="{model}", {labels}}}': values
        for name, model, labels, values in rows
        for target in "12"
    }


def test_models_add_up_can_be_chosen_and_do_not_hide_each_other(tmp_path):
    rows = [
        ("requests_total", BIG, 'ingress="i", status="200"', "0+6000x5"),
        ("requests_total", BIG, 'ingress="i", status="500"', "0x5"),
        ("requests_total", SMALL, 'ingress="i", status="200"', "0+60x5"),
        ("requests_total", SMALL, 'ingress="i", status="500"', "0+60x5"),
        ("requests_total", "", 'ingress="i", status="404"', "0+60x5"),
        ("refused_requests_total", "", 'ingress="i", reason="unknown_model"', "0x5"),
        ("prompt_tokens_total", BIG, 'replica="a", source="device"', "0+6000x5"),
        ("prompt_tokens_total", SMALL, 'replica="b", source="device"', "0+60x5"),
        ("prompt_tokens_total", SMALL, 'replica="b", source="computed"', "0+180x5"),
        ("capacity_missed_tokens_total", SMALL, 'replica="b", scale="2"', "0+120x5"),
    ]
    for model in (BIG, SMALL):
        rows.append(("replicas", model, 'ingress="i", state="wanted"', "2x5"))
        rows.append(("replicas", model, 'ingress="i", state="ready"', "1x5"))
    checks = [
        expect("Requests", {'status="200"': 101, 'status="500"': 1, 'status="404"': 1}),
        expect("Requests", {'status="200"': 100, 'status="500"': 0}, [BIG]),
        expect("Requests", {'status="200"': 101, 'status="500"': 1}, [BIG, SMALL]),
        expect("Refused requests", {"": 0}, [BIG]),
        expect("Server errors", {"": 0.5}),
        expect("Replicas missing", {"": 2}),
        expect("Hit rate by model", {f'model="{BIG}"': 1, f'model="{SMALL}"': 0.25}),
        expect("Hit rate with more cache", {f'model="{SMALL}", scale="2"': 0.5}),
    ]
    run_cases(tmp_path, scraped_twice(rows), promql_expr_test=checks)


def test_the_teams_row_shows_each_teams_use_of_each_model(tmp_path):
    rows = [
        ("team_requests_total", BIG, 'ingress="i", team="x", status="200"', "0+60x5"),
        ("team_requests_total", SMALL, 'ingress="i", team="x", status="200"', "0+60x5"),
        ("team_requests_total", BIG, 'ingress="i", team="x", status="429"', "0+120x5"),
        ("team_requests_total", BIG, 'ingress="i", team="x", status="499"', "0+60x5"),
        ("team_tokens_total", BIG, 'replica="a", team="x", kind="cached"', "0+180x5"),
        ("team_tokens_total", BIG, 'replica="a", team="x", kind="computed"', "0+60x5"),
        ("team_tokens_total", BIG, 'replica="a", team="x", kind="generated"', "0+600x5"),
        ("team_compute_seconds_total", BIG, 'replica="a", team="x"', "0+45x5"),
        ("team_compute_seconds_total", BIG, 'replica="a", team="y"', "0+15x5"),
        ("team_compute_seconds_total", SMALL, 'replica="b", team="y"', "0+30x5"),
        ("team_requests_waiting", BIG, 'replica="a", team="x"', "3x5"),
        ("team_requests_waiting", BIG, 'replica="c", team="x"', "4x5"),
    ]
    x, y = (f'model="{BIG}", team="{team}"' for team in "xy")
    tokens = {"cached": 3, "computed": 1, "generated": 10}
    checks = [
        expect("Requests by team", {'team="x"': 5}),
        expect("Refusals by team", {'team="x", status="429"': 2}),
        expect("Tokens by team", {f'team="x", kind="{kind}"': n for kind, n in tokens.items()}),
        expect("Hit rate by team", {x: 0.75}),
        expect("Share of computing time", {x: 0.75, y: 0.25, f'model="{SMALL}", team="y"': 1}),
        expect("Waiting by team", {x: 7}),
    ]
    run_cases(tmp_path, scraped_twice(rows), promql_expr_test=checks)
