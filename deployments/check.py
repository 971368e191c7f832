"""`warmslot check`: says what will work with a model, without its weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from deployments.config import Settings, StartupError, parse_settings


def check_command(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A hub name, a folder, a GGUF file or org/repo:TAG."),
    ],
    chat_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this in place of the model's.")
    ] = None,
    response_template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this in place of the model's.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The hub revision.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the tokenizer's own Python code.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say whether a model's tool calls and reasoning are understood, and which engines run it."""
    files = {"chat_template": chat_template, "response_template": response_template}
    given: dict[str, Any] = {key: str(path) for key, path in files.items() if path}
    if trust_remote_code:
        given |= {"engine": "vllm", "engine_args": {"trust_remote_code": True}}
    try:
        report = _report(parse_settings(Settings, {"model": model, "revision": revision} | given))
    except (StartupError, ValueError) as error:
        typer.echo(f"warmslot: {error}", err=True)
        if not trust_remote_code and "trust_remote_code" in str(error):
            typer.echo("warmslot: for this command, that is --trust-remote-code", err=True)
        raise typer.Exit(1) from None
    typer.echo(json.dumps(report, indent=2) if as_json else _as_text(report))


def _report(settings: Settings) -> dict[str, Any]:
    # These take seconds to import, which the other commands should not pay.
    from deployments.api.chat.summary import chat_facts, chat_warnings
    from deployments.api.served_model import ServedModel
    from deployments.engines.interface import Support
    from deployments.engines.loading import support_by_engine
    from deployments.startup.model_files import fetch_model

    model_dir = fetch_model(settings, weights=False)
    planner = ServedModel.for_settings(settings, model_dir).planner
    engines = support_by_engine(model_dir)
    if settings.runs_model_code and engines["torch"].runs and _needs_code(model_dir):
        engines["torch"] = Support(runs=False, note="only engine=vllm runs a tokenizer's own code")
    return {
        "model": settings.model,
        **asdict(planner.verdict),
        "format": chat_facts(planner),
        "engines": {name: asdict(each) for name, each in engines.items()},
        "warnings": chat_warnings(planner),
    }


def _needs_code(model_dir: Path) -> bool:
    from deployments.startup.tokenizer import load_tokenizer

    try:
        load_tokenizer(model_dir, runs_code=False)
    except ValueError:
        return True
    return False


def _as_text(report: dict[str, Any]) -> str:
    history = "stays cached"
    if not report["append_only"]:
        history = "is rewritten, even in a tool loop"
    elif not report["keeps_earlier_turns"]:
        history = "stays cached in a tool loop, and is rewritten when the user speaks again"
    facts = report["format"] | {"history": history}
    for name, engine in report["engines"].items():
        verdict = {True: "runs it", False: "does not run it", None: "may run it"}[engine["runs"]]
        tiers = f", with these tiers: {', '.join(engine['tiers'])}" if engine["tiers"] else ""
        facts[name] = verdict + tiers + (f" ({engine['note']})" if engine["note"] else "")
    lines = [report["model"], *(f"  {name:<12}{value}" for name, value in facts.items())]
    return "\n".join([*lines, *(f"warning: {warning}" for warning in report["warnings"])])
