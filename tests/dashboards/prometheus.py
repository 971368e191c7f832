"""Prometheus's programs, and the dashboard's queries as Grafana would send them."""

import json
import shutil
import subprocess

from tests.resources import ROOT, unavailable

FOLDER = ROOT / "dashboards"
DASHBOARD = json.loads((FOLDER / "warmslot.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}


def program(name):
    return shutil.which(name) or unavailable(f"{name} is missing: install Debian's prometheus")


def promtool(*arguments, text=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def queries(job="warmslot", replica=VARIABLES["replica"]["allValue"], window="1m"):
    """Each panel's queries, by its title."""

    def fill(query):
        query = query.replace("$__rate_interval", window).replace("$__range", "1h")
        return query.replace("$job", job).replace("$replica", replica)

    return {panel["title"]: [fill(t["expr"]) for t in panel["targets"]] for panel in PANELS}
