"""`warmslot simulate`: reads its options, runs a simulation for each combination, and prints."""

import itertools
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.progress import Progress

from deployments.replay.readers import DEFAULT_MODEL, TraceError, read_trace
from deployments.replay.report.sweep import Run, brief_rows, describe_shared
from deployments.replay.report.table import print_rows
from deployments.replay.simulation.scenario import POLICIES, Scenario
from deployments.replay.simulation.simulator import PARTS, simulate
from deployments.replay.trace import Trace

_NUMBER = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)([kmg]?)")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_LARGEST = 10**15
_WHOLE = ("replicas", "cache_tokens", "ram_tokens", "disk_tokens")
_MAY_BE_ZERO = ("ram_tokens", "disk_tokens", "event_delay_s")

Several = list[str] | None


def _fail(reason: str) -> NoReturn:
    typer.echo(f"warmslot: {reason}", err=True)
    raise typer.Exit(1)


def _number_option(field: str, meaning: str) -> Any:
    return typer.Option(
        _flag(field),
        metavar="N,...",
        help=meaning,
        show_default=f"{getattr(Scenario(), field):g}",
        rich_help_panel="The cluster (several values make a sweep)",
    )


def _flag(field: str) -> str:
    return "--" + field.removesuffix("_s").replace("_", "-")


def simulate_command(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="TRACE", help="A file or folder: Mooncake, claude-code, or OpenAI messages."
        ),
    ],
    policy: Annotated[
        Several, typer.Option(metavar="NAME,...", help=f"By default all: {', '.join(POLICIES)}.")
    ] = None,
    without: Annotated[
        Several,
        typer.Option(
            metavar="PART,...", help=f"Leave out of warmslot: {', '.join(sorted(PARTS))}."
        ),
    ] = None,
    replicas: Annotated[Several, _number_option("replicas", "How many.")] = None,
    cache_tokens: Annotated[Several, _number_option("cache_tokens", "Of each replica.")] = None,
    ram_tokens: Annotated[Several, _number_option("ram_tokens", "Each one's RAM tier.")] = None,
    disk_tokens: Annotated[Several, _number_option("disk_tokens", "Each one's disk tier.")] = None,
    prefill_rate: Annotated[Several, _number_option("prefill_rate", "Tokens a second.")] = None,
    step_s: Annotated[Several, _number_option("step_s", "Seconds for the shortest step.")] = None,
    copy_rate: Annotated[
        Several, _number_option("copy_rate", "Tokens a second from another replica.")
    ] = None,
    event_delay_s: Annotated[
        Several, _number_option("event_delay_s", "Seconds until the router hears of a change.")
    ] = None,
    speedup: Annotated[Several, _number_option("speedup", "How much faster requests come.")] = None,
    block_size: Annotated[
        int | None, typer.Option(min=1, help="In tokens: a multiple of the trace's own.")
    ] = None,
    model: Annotated[str, typer.Option(help="Whose tokenizer reads messages.")] = DEFAULT_MODEL,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    report: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write an HTML page with plots.")
    ] = None,
) -> None:
    """Compare routing policies on a trace, with a simulated cluster. Numbers may be 500k or 1M."""
    sweeps = {
        "replicas": replicas,
        "cache_tokens": cache_tokens,
        "ram_tokens": ram_tokens,
        "disk_tokens": disk_tokens,
        "prefill_rate": prefill_rate,
        "step_s": step_s,
        "copy_rate": copy_rate,
        "event_delay_s": event_delay_s,
        "speedup": speedup,
    }
    scenarios = list(_scenarios(policy, without, sweeps))
    if report and not report.parent.is_dir():  # Better now than after the simulations.
        _fail(f"--report: {report.parent} is not a folder")
    if report and report.resolve() == path.resolve():
        _fail("--report would overwrite the trace")
    logging.basicConfig(format="warmslot: %(message)s")
    try:
        trace = read_trace(path, block_size=block_size, model=model)
    except TraceError as error:
        _fail(str(error))
    runs = list(_run_all(trace, scenarios))
    if as_json:
        print_rows([run.settings() | run.figures() for run in runs], as_json=True)
    else:
        typer.echo(f"Simulated, with {describe_shared(runs)}\n")
        print_rows(brief_rows(runs), as_json=False)
    if report:
        _write_report(report, path.resolve().name, runs)


def _scenarios(policy: Several, without: Several, sweeps: dict[str, Several]) -> Iterator[Scenario]:
    policies = _names("--policy", policy or ["all"], (*POLICIES, "all"))
    policies = list(POLICIES) if "all" in policies else policies
    parts = frozenset(_names("--without", without or [], PARTS))
    if parts and "warmslot" not in policies:
        _fail("--without leaves out parts of warmslot, which --policy does not name")
    values = {field: _numbers(field, given) for field, given in sweeps.items() if given}
    for combination in itertools.product(*values.values()):
        settings = dict(zip(values, combination, strict=True))
        for name in policies:
            yield Scenario(name, **settings, without=parts if name == "warmslot" else frozenset())


def _words(given: Sequence[str]) -> list[str]:
    return [word.strip().lower() for text in given for word in text.split(",")]


def _names(flag: str, given: Sequence[str], known: Collection[str]) -> list[str]:
    spellings = {name.replace("_", "-"): name for name in known}
    names = []
    for word in _words(given):
        if (name := spellings.get(word.replace("_", "-"))) is None:
            _fail(f"{flag}: {word!r} is not one of {', '.join(sorted(known))}")
        names.append(name)
    return list(dict.fromkeys(names))


def _numbers(field: str, given: Sequence[str]) -> list[Any]:
    for text in given:
        if field != "replicas" and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text.strip()):
            _fail(
                f"{_flag(field)}: {text!r} could be one number or several: "
                "leave out the commas, or repeat the option"
            )
    return list(dict.fromkeys(_number(field, word) for word in _words(given)))


def _number(field: str, word: str) -> float:
    if match := _NUMBER.fullmatch(word.replace("_", "")):
        number = Decimal(match[1]) * _MULTIPLES[match[2]]  # As floats, 1.1k is not whole.
        if number > _LARGEST:
            _fail(f"{_flag(field)}: {word!r} is too large")
        if (number or field in _MAY_BE_ZERO) and not (field in _WHOLE and number % 1):
            return int(number) if field in _WHOLE else float(number)
    kind = "a whole number" if field in _WHOLE else "a number"
    bound = "of 0 or more" if field in _MAY_BE_ZERO else "above 0"
    _fail(f"{_flag(field)}: {word!r} is not {kind} {bound}")


def _run_all(trace: Trace, scenarios: Sequence[Scenario]) -> Iterator[Run]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("")
        for number, scenario in enumerate(scenarios, 1):
            label = f"Simulating {scenario.policy} ({number} of {len(scenarios)})"
            progress.reset(bar, total=len(trace.requests), description=label)
            if not console.is_terminal:
                typer.echo(label, err=True)
            samples = simulate(trace, scenario, lambda count: progress.advance(bar, count))
            if not samples:
                smallest = min(r.num_tokens + r.num_output for r in trace.requests)
                _fail(
                    f"no request fits --cache-tokens {scenario.cache_tokens}: the smallest "
                    f"has {smallest} tokens, and a block {trace.block_size}"
                )
            yield Run(scenario, samples, len(trace.requests) - len(samples))


def _write_report(file: Path, trace_name: str, runs: Sequence[Run]) -> None:
    from deployments.replay.report.page import render_report  # matplotlib is slow to import.

    try:
        file.write_text(render_report(trace_name, runs), encoding="utf-8", errors="replace")
    except OSError as error:
        _fail(f"--report: cannot write {file}: {error.strerror}")
