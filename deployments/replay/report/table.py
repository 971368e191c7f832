"""Rows of figures, as a table or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Figures = Mapping[str, Any]

_HEADINGS = {
    "ram_tokens": "RAM tokens",
    "step_s": "step (s)",
    "event_delay_s": "event delay (s)",
    "ttft_mean_s": "TTFT mean (s)",
    "ttft_p50_s": "TTFT p50 (s)",
    "ttft_p90_s": "TTFT p90 (s)",
    "ttft_p99_s": "TTFT p99 (s)",
    "output_tokens_per_s": "output tokens/s",
}


def heading(name: str) -> str:
    return _HEADINGS.get(name, name.replace("_", " "))


def cell(name: str, value: Any) -> str:
    if value is None:
        return "unknown"
    if isinstance(value, list):
        return ",".join(value) or "none"
    if name == "hit_rate":
        return f"{value:.1%}"
    if name.startswith("ttft_"):
        return f"{value:,.3f}"
    if name == "output_tokens_per_s":
        return f"{value:,.1f}"
    return value if isinstance(value, str) else f"{value:,.12g}"


def print_rows(rows: Sequence[Figures], as_json: bool) -> None:
    """Print at least one row. All rows have the same keys."""
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, value in rows[0].items():
        justify_left = isinstance(value, str)
        title = Text(heading(name).replace(" ", "\n", 1))
        table.add_column(title, justify="left" if justify_left else "right")
    for row in rows:
        table.add_row(*(Text(cell(name, value)) for name, value in row.items()))
    # A narrow terminal may wrap a line, but rich would cut digits off a figure.
    Console(width=10_000).print(table)
