import re

import yaml

from tests.dashboards.prometheus import FOLDER, promtool, run_cases
from tests.resources import ROOT

[GROUP] = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
ALERTS = {rule["alert"] for rule in GROUP["rules"]}


def test_each_alert_fires_and_stays_quiet():
    cases = yaml.safe_load((FOLDER / "alerts_test.yaml").read_text())["tests"]
    covered = {
        (re.search(r'alertname="(\w+)"', check["expr"])[1], bool(check["exp_samples"]))
        for case in cases
        for check in case["promql_expr_test"]
    }
    assert covered == {(alert, fires) for alert in ALERTS for fires in (True, False)}
    assert "SUCCESS" in promtool("test", "rules", FOLDER / "alerts_test.yaml")


def test_a_quiet_model_in_trouble_alerts_by_name_beside_a_busy_one_that_is_well(tmp_path):
    rows = [  # A metric, its labels, and its values for the well model and for the other.
        ("kv_short_saves_total", 'replica="{}", tier="ram"', "0x40", "1x40"),
        ("prompt_tokens_total", 'replica="{}", source="computed"', "0+99000x40", "0+100x40"),
        ("missed_tokens_total", 'replica="{}", cause="evicted"', "0x40", "0+30x40"),
        ("missed_tokens_total", 'replica="{}", cause="stale"', "0x40", "0+30x40"),
        ("rewritten_tokens_total", 'replica="{}", part="tools"', "0x40", "0+30x40"),
        ("requests_running", 'replica="{}"', "60x40", "20x40"),
        ("requests_running", 'replica="{}-2"', "60x40", "0x40"),
        ("requests_waiting", 'replica="{}"', "0x40", "0x40"),
        ("requests_waiting", 'replica="{}-2"', "0x40", "0x40"),
        ("kv_load_failures_total", 'replica="{}", tier="ram"', "0x40", "0+1x40"),
        ("replicas", 'ingress="i", state="wanted"', "4x40", "1x40"),
        ("replicas", 'ingress="i", state="ready"', "6x40", "0x40"),
        ("replica_up", 'replica="{}"', "1x40", "0x40"),
    ]
    series = {
        f'warmslot_{name}{{job="warmslot", model="org/{model}", {labels.format(model)}}}': values
        for name, labels, *both in rows
        for model, values in zip(("well", "ill"), both, strict=True)
    }
    more_labels = {
        "WarmslotSingleTokenSaves": {"replica": "ill", "tier": "ram"},
        "WarmslotLoadFailures": {"replica": "ill", "tier": "ram"},
        "WarmslotReplicaNotAnswering": {"replica": "ill"},
        "WarmslotRewrittenPrefixes": {"part": "tools"},
    }

    def check(rule):
        labels = {"job": "warmslot", "model": "org/ill", **more_labels.get(rule["alert"], {})}
        summary = "org/ill: " + rule["annotations"]["summary"].rpartition("}} ")[2]
        alert = {
            "exp_labels": labels | rule["labels"],
            "exp_annotations": rule["annotations"] | {"summary": summary},
        }
        return {"alertname": rule["alert"], "eval_time": "35m", "exp_alerts": [alert]}

    checks = [check(rule) for rule in GROUP["rules"] if rule["alert"] != "WarmslotUnreachable"]
    run_cases(tmp_path, series, [FOLDER / "alerts.yaml"], alert_rule_test=checks)


def test_the_docs_say_what_to_do_about_each_alert():
    docs = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^### (Warmslot\w+)$", docs, re.MULTILINE)) == ALERTS
