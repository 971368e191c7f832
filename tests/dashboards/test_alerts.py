import re

import yaml

from tests.dashboards.prometheus import FOLDER, promtool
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


def test_the_docs_say_what_to_do_about_each_alert():
    docs = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^### (Warmslot\w+)$", docs, re.MULTILINE)) == ALERTS
