"""Lays the panels out as a Grafana dashboard. `make dashboard` writes it to warmslot.json."""

import json
from itertools import count
from pathlib import Path
from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

from dashboards.panels import ROWS, Graph, Number

OUTPUT = Path(__file__).with_name("warmslot.json")
_SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def _number(panel: Number) -> stat.Panel:
    steps = [models.Threshold(None, "blue")]
    if panel.red_from is not None:
        steps = [models.Threshold(None, "green"), models.Threshold(panel.red_from, "red")]
    return (
        stat.Panel()
        .span(4)
        .height(4)
        .with_target(prometheus.Dataquery().ref_id("A").expr(panel.query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def _graph(panel: Graph) -> timeseries.Panel:
    stacking = styles.StackingMode.NORMAL if panel.stacked else styles.StackingMode.NONE
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    graph = (
        timeseries.Panel()
        .span(12)
        .height(7)
        .min(0)
        .fill_opacity(50 if panel.stacked else 0)
        .stacking(common.StackingConfig().mode(stacking))
        .legend(legend)
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
    )
    for letter, (name, query) in zip(ascii_uppercase, panel.queries.items(), strict=False):
        target = prometheus.Dataquery().ref_id(letter).expr(query).legend_format(name)
        graph.with_target(target.range())
    return graph


def _label_variable(label: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def _choice_of_several(label: str, series: str, everything: str) -> dashboard.QueryVariable:
    """Grafana escapes the chosen values for a regular expression, and leaves `everything` as is."""
    return (
        _label_variable(label, series)
        .multi(True)
        .include_all(True)
        .all_value(everything)
        .current(models.VariableOption(text="All", value="$__all"))
    )


def render() -> str:
    # All takes in series that have no model, and replicas that start after the page was opened.
    model = _choice_of_several("model", 'warmslot_replicas{job="$job"}', ".*")
    replica = _choice_of_several(
        "replica", 'warmslot_replica_up{job="$job", model=~"$model"}', ".+"
    )
    board = (
        dashboard.Dashboard("warmslot")
        .uid("warmslot")
        .tags(["warmslot"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_label_variable("job", "warmslot_replicas"))
        .with_variable(model)
        .with_variable(replica)
    )
    ids = count(1)
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            built = _number(panel) if isinstance(panel, Number) else _graph(panel)
            built.id(next(ids)).title(panel.title).description(panel.reading)
            board.with_panel(built.unit(panel.unit).datasource(_SOURCE))
    # The SDK's encoder knows its models, and json's gives a stable order.
    plain = json.loads(JSONEncoder().encode(board.build()))
    return json.dumps(plain, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
