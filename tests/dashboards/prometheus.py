"""Prometheus's programs, and the dashboard's queries as Grafana would send them."""

import json
import re
import shutil
import subprocess

import yaml

from tests.resources import ROOT, unavailable

FOLDER = ROOT / "dashboards"
DASHBOARD = json.loads((FOLDER / "warmslot.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
TEAM_PANELS = [panel["title"] for panel in PANELS if "_team_" in panel["targets"][0]["expr"]]
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


def program(name):
    return shutil.which(name) or unavailable(f"{name} is missing: install Debian's prometheus")


def promtool(*arguments, text=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_cases(folder, series, rule_files=(), **checks):
    """Have promtool check queries or alerts, on series that have a value each minute."""
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    case = {"interval": "1m", "input_series": inputs, **checks}
    file = folder / "test.yaml"
    file.write_text(yaml.safe_dump({"rule_files": list(map(str, rule_files)), "tests": [case]}))
    assert "SUCCESS" in promtool("test", "rules", file)


def choose(models):
    """Grafana escapes each name for a regular expression, and then for a string."""
    escaped = (re.sub(r"[$^*{}\[\]+?.()|\\]", r"\\\g<0>", name) for name in models)
    pattern = "|".join(name.replace("\\", "\\\\") for name in escaped)
    return f"({pattern})" if models else VARIABLES["model"]["allValue"]


def queries(job="warmslot", replica=VARIABLES["replica"]["allValue"], window="1m", models=()):
    """Each panel's queries, by its title."""

    def fill(query):
        query = query.replace("$__rate_interval", window).replace("$__range", "1h")
        return (
            query.replace("$job", job)
            .replace("$replica", replica)
            .replace("$model", choose(models))
        )

    return {panel["title"]: [fill(t["expr"]) for t in panel["targets"]] for panel in PANELS}
