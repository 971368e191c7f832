"""One self-contained HTML page about a set of simulations."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from deployments.replay.report.sweep import (
    Run,
    brief_rows,
    describe,
    describe_shared,
    varied_settings,
)
from deployments.replay.report.table import cell, heading
from deployments.replay.simulation.scenario import POLICIES

_PLOTTED = ("hit_rate", "ttft_mean_s", "ttft_p99_s")
# Beyond this ratio of largest to smallest, an overloaded run would flatten all the others.
_LOG_SCALE_RATIO = 30

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>warmslot simulation of {{ name }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { border-bottom: 1px solid #ddd; padding: .3rem .6rem; text-align: right }
th:first-child, td:first-child { text-align: left; white-space: nowrap }
img { width: 100% }
</style>
</head>
<body>
<h1>Simulation of {{ name }}</h1>
<p>Every figure is simulated with a cost model, not measured. TTFT is the time to first token.
The hit rate is the share of prompt tokens that were not computed again. Rejected requests are
too large for one replica's cache, and count in no other figure.</p>
<p>In every run: {{ shared }}.</p>
<div><table>
<tr>{% for key in rows[0] %}<th>{{ heading(key) }}</th>{% endfor %}</tr>
{% for row in rows -%}
<tr>{% for key, value in row.items() %}<td>{{ cell(key, value) }}</td>{% endfor %}</tr>
{% endfor -%}
</table></div>
{% for title, image in plots -%}
<h2>{{ title }}</h2>
<img alt="{{ title }}" src="data:image/svg+xml;base64,{{ image }}">
{% endfor -%}
</body>
</html>
"""


def render_report(trace_name: str, runs: Sequence[Run]) -> str:
    template = jinja2.Environment(autoescape=True).from_string(_PAGE)
    return template.render(
        name=trace_name,
        shared=describe_shared(runs),
        rows=brief_rows(runs),
        plots=[(title, _as_base64_svg(figure)) for title, figure in draw_plots(runs)],
        heading=heading,
        cell=cell,
    )


def draw_plots(runs: Sequence[Run]) -> Iterator[tuple[str, Figure]]:
    """Compare the policies, along the longest sweep if there is one."""
    swept = [name for name in varied_settings(runs) if name not in ("policy", "without")]
    if not swept:
        yield "The policies side by side", _draw_bars(runs)
        yield "How long requests wait for their first token", _draw_waits(runs)
        return
    along = max(swept, key=lambda name: len({getattr(run.scenario, name) for run in runs}))
    groups = defaultdict(list)
    for run in runs:
        groups[describe(run, [name for name in swept if name != along])].append(run)
    for fixed, group in groups.items():
        yield (
            f"By {heading(along)}" + (f", with {fixed}" if fixed else ""),
            _draw_sweep(group, along),
        )


def _draw_bars(runs: Sequence[Run]) -> Figure:
    figure = Figure(figsize=(11, 1 + 0.35 * len(runs)), layout="constrained")
    policies = [run.scenario.policy for run in runs]
    for name, axes in zip(_PLOTTED, figure.subplots(1, len(_PLOTTED), sharey=True), strict=True):
        values = [run.figures()[name] for run in runs]
        bars = axes.barh(policies, values, color=list(map(_colour, policies)))
        axes.bar_label(bars, [cell(name, value) for value in values], padding=3)
        axes.set(title=heading(name), xticks=[], xlim=(0, 1.3 * max(values) or 1))
        axes.yaxis.set_inverted(True)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _draw_waits(runs: Sequence[Run]) -> Figure:
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes, shares = figure.subplots(), np.linspace(0, 1, 201)
    for run in runs:
        waits = np.quantile([sample.ttft_s for sample in run.samples], shares)
        axes.plot(waits, shares, color=_colour(run.scenario.policy), label=run.scenario.policy)
    axes.set(xscale="log", xlabel="TTFT (s)", ylabel="requests that wait no longer")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _finish(figure, axes)
    return figure


def _draw_sweep(runs: Sequence[Run], along: str) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    lines = defaultdict(list)
    for run in sorted(runs, key=lambda run: getattr(run.scenario, along)):
        lines[run.scenario.policy].append(run.settings() | run.figures())
    for name, axes in zip(_PLOTTED, figure.subplots(1, len(_PLOTTED)), strict=True):
        for policy, rows in lines.items():
            xs, ys = [row[along] for row in rows], [row[name] for row in rows]
            axes.plot(xs, ys, marker="o", color=_colour(policy), label=policy)
        values = [row[name] for rows in lines.values() for row in rows]
        if name != "hit_rate" and max(values) > _LOG_SCALE_RATIO * min(values) > 0:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * max(values) or 1)
        if name == "hit_rate":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if max(xs) >= 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5, integer=along == "replicas")
        axes.set(title=heading(name), xlabel=heading(along))
    _finish(figure, axes)
    return figure


def _finish(figure: Figure, labelled: Axes) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(*labelled.get_legend_handles_labels(), loc="outside right upper", frameon=False)


def _colour(policy: str) -> str:
    return f"C{POLICIES.index(policy)}"


def _as_base64_svg(figure: Figure) -> str:
    svg = io.BytesIO()
    # Without a salt the ids are random, and a date would also make each page different.
    with matplotlib.rc_context({"svg.hashsalt": "warmslot"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return base64.b64encode(svg.getvalue()).decode()
