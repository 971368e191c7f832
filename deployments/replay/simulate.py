"""`warmslot simulate`: declares its options, has the simulations run, and prints."""

import logging
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from deployments.replay import study
from deployments.replay.options import (
    OptionError,
    flag,
    list_scenarios,
    read_names,
    read_number,
    read_numbers,
)
from deployments.replay.profiles import SHIPPED, read_profile
from deployments.replay.readers import DEFAULT_MODEL, TraceError, read_trace
from deployments.replay.report.answer import Answer
from deployments.replay.report.collapse import list_collapses
from deployments.replay.report.sweep import Run, brief_rows, describe_shared
from deployments.replay.report.table import print_json, print_rows
from deployments.replay.runner import Runner
from deployments.replay.simulation.scenario import PARTS, POLICIES, Scenario
from deployments.replay.sizing import Target
from deployments.startup.machine import count_cores

Several = list[str] | None
One = str | None

_CLUSTER = "The cluster (several values make a sweep)"
_ENGINE = "The engine"
_LOAD = "The load"
_SIZING = "Sizing"


def _several(field: str, meaning: str, panel: str = _CLUSTER) -> Any:
    return _one(field, meaning, panel, "N,...")


def _one(field: str, meaning: str, panel: str, metavar: str = "N") -> Any:
    default = getattr(Scenario, field, None)
    return typer.Option(
        flag(field),
        metavar=metavar.replace("N", "S") if field.endswith("_s") else metavar,
        help=meaning,
        show_default=default is not None and field != "sessions" and f"{default:g}",
        rich_help_panel=panel,
    )


def simulate_command(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="TRACE", help="A file or folder: a recording, request bodies or a public trace."
        ),
    ],
    policy: Annotated[
        Several,
        typer.Option(
            metavar="NAME,...",
            help=f"By default all, or warmslot with a target: {', '.join(POLICIES)}.",
        ),
    ] = None,
    without: Annotated[
        Several,
        typer.Option(
            metavar="PART,...", help=f"Leave out of warmslot: {', '.join(sorted(PARTS))}."
        ),
    ] = None,
    equal_replicas: Annotated[
        bool,
        typer.Option("--equal-replicas", help="Give the baselines short-first, leases and pulls."),
    ] = False,
    replicas: Annotated[Several, _several("replicas", "How many.")] = None,
    ingresses: Annotated[Several, _several("ingresses", "How many, for warmslot.")] = None,
    cache_tokens: Annotated[Several, _several("cache_tokens", "Of each replica.")] = None,
    ram_tokens: Annotated[Several, _several("ram_tokens", "Each one's RAM tier.")] = None,
    disk_tokens: Annotated[Several, _several("disk_tokens", "Each one's disk tier.")] = None,
    copy_rate: Annotated[
        Several, _several("copy_rate", "Tokens a second from another replica.")
    ] = None,
    event_delay_s: Annotated[
        Several, _several("event_delay_s", "Seconds until the router hears of a change.")
    ] = None,
    max_hold_s: Annotated[
        Several, _several("max_hold_s", "The longest that a cold request is held; 0 is off.")
    ] = None,
    profile: Annotated[
        One,
        typer.Option(
            metavar="FILE|NAME",
            help=f"What a step costs: a file, or one of {', '.join(SHIPPED)}.",
            rich_help_panel=_ENGINE,
        ),
    ] = None,
    engine: Annotated[
        One,
        typer.Option(
            metavar="torch|vllm",
            help="By default the profile's, or else torch.",
            rich_help_panel=_ENGINE,
        ),
    ] = None,
    prefill_rate: Annotated[Several, _several("prefill_rate", "Tokens a second.", _ENGINE)] = None,
    step_s: Annotated[Several, _several("step_s", "The shortest step.", _ENGINE)] = None,
    max_batch_tokens: Annotated[
        Several, _several("max_batch_tokens", "In one step; 8192 on vLLM.", _ENGINE)
    ] = None,
    max_running: Annotated[
        Several, _several("max_running", "Requests in one step; 1024 on vLLM.", _ENGINE)
    ] = None,
    speedup: Annotated[
        Several, _several("speedup", "How much faster requests come, or users think.", _LOAD)
    ] = None,
    sessions: Annotated[
        Several, _several("sessions", "Keep so many conversations going: a closed loop.", _LOAD)
    ] = None,
    duration_s: Annotated[One, _one("duration_s", "Of a closed loop.", _LOAD)] = None,
    warm_up_s: Annotated[
        One, _one("warm_up_s", "Not counted; a fifth of a given duration.", _LOAD)
    ] = None,
    max_think_s: Annotated[One, _one("max_think_s", "Longer pauses are cut.", _LOAD)] = None,
    seed: Annotated[One, _one("seed", "For the order of conversations.", _LOAD)] = None,
    target_ttft_s: Annotated[
        One, _one("target_ttft_s", "Size for this p99 time to first token.", _SIZING)
    ] = None,
    target_turn_s: Annotated[
        One, _one("target_turn_s", "Size for this mean time of a whole answer.", _SIZING)
    ] = None,
    kv_bytes: Annotated[
        One, _one("kv_bytes", "Bytes of KV for a token, to give RAM in GiB.", _SIZING)
    ] = None,
    block_size: Annotated[
        int | None, typer.Option(min=1, help="In tokens: a multiple of the trace's own.")
    ] = None,
    model: Annotated[str, typer.Option(help="Whose tokenizer reads messages.")] = DEFAULT_MODEL,
    jobs: Annotated[
        One, typer.Option(metavar="N", help="Worker processes. By default, one for each core.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    report: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write an HTML page with plots.")
    ] = None,
) -> None:
    """Compare routing policies on a trace, or size a cluster for it. Numbers may be 500k or 1M."""
    sweeps = {
        "replicas": replicas,
        "ingresses": ingresses,
        "cache_tokens": cache_tokens,
        "ram_tokens": ram_tokens,
        "disk_tokens": disk_tokens,
        "prefill_rate": prefill_rate,
        "step_s": step_s,
        "copy_rate": copy_rate,
        "event_delay_s": event_delay_s,
        "max_batch_tokens": max_batch_tokens,
        "max_running": max_running,
        "max_hold_s": max_hold_s,
        "speedup": speedup,
        "sessions": sessions,
    }
    singles = {
        "duration_s": duration_s,
        "warm_up_s": warm_up_s,
        "max_think_s": max_think_s,
        "seed": seed,
    }
    logging.basicConfig(format="warmslot: %(message)s")
    try:
        values = {field: read_numbers(field, given) for field, given in sweeps.items() if given}
        values |= {f: [read_number(f, text)] for f, text in singles.items() if text is not None}
        values |= {"equal_replicas": [equal_replicas], **_read_engine(engine)}
        target = Target(
            _optional("target_ttft_s", target_ttft_s), _optional("target_turn_s", target_turn_s)
        )
        token_bytes, num_workers = _optional("kv_bytes", kv_bytes), _optional("jobs", jobs)
        if target.limits:
            study.check_sizable(values)
        elif token_bytes:
            _fail("--kv-bytes is for sizing, which needs --target-ttft or --target-turn")
        scenarios = list_scenarios(
            policy or ["warmslot" if target.limits else "all"],
            without or [],
            values,
            None if profile is None else read_profile(profile),
        )
        if report:  # Better now than after the simulations.
            _check_report(report, path, profile)
        trace = read_trace(path, block_size=block_size, model=model)
        study.check_fit(trace, scenarios)
        with closing(Runner(trace, num_workers or count_cores())) as runner:
            if target.limits:
                answer = study.find_size(runner, scenarios, target, token_bytes, not ram_tokens)
                runs = study.try_loads(runner, scenarios, answer, adds_loads=bool(report))
            else:
                answer, runs = None, study.compare(runner, scenarios)
    except (OptionError, TraceError) as error:
        _fail(str(error))
    except BrokenExecutor:
        _fail("a worker process died, perhaps for lack of memory: try fewer --jobs")
    _print(runs, answer, as_json)
    if report:
        _write_report(report, path.resolve().name, runs, answer)


def _fail(reason: str) -> NoReturn:
    typer.echo(f"warmslot: {reason}", err=True)
    raise typer.Exit(1)


def _optional(field: str, text: One) -> Any:
    return None if text is None else read_number(field, text)


def _read_engine(text: One) -> dict[str, list[str]]:
    if text is None:
        return {}
    engines = read_names("--engine", [text], ("torch", "vllm"))
    if len(engines) > 1:
        _fail("--engine takes only one value")
    return {"engine": engines}


def _check_report(report: Path, trace: Path, profile: One) -> None:
    if not report.parent.is_dir():
        _fail(f"--report: {report.parent} is not a folder")
    if report.resolve() == trace.resolve():
        _fail("--report would overwrite the trace")
    if profile and report.resolve() == Path(profile).resolve():
        _fail("--report would overwrite the profile")


def _print(runs: Sequence[Run], answer: Answer | None, as_json: bool) -> None:
    if as_json:
        rows = [run.row for run in runs]
        collapses = list_collapses(runs)
        print_json(answer.as_json() | {"collapse": collapses, "runs": rows} if answer else rows)
        return
    if answer:
        typer.echo("\n".join(answer.sentences()) + "\n")
        print_rows(answer.rows(), as_json=False)
        typer.echo()
    typer.echo(f"Simulated, with {describe_shared(runs)}\n")
    print_rows(brief_rows(runs), as_json=False)


def _write_report(file: Path, trace_name: str, runs: Sequence[Run], answer: Answer | None) -> None:
    from deployments.replay.report.page import render_report  # matplotlib is slow to import.

    try:
        file.write_text(render_report(trace_name, runs, answer), encoding="utf-8", errors="replace")
    except OSError as error:
        _fail(f"--report: cannot write {file}: {error.strerror}")
