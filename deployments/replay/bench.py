"""`warmslot bench`: replays dialogues against any OpenAI-compatible server."""

import asyncio
import json
import logging
import math
import os
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console
from rich.progress import Progress

from deployments.replay.readers import read_dialogues
from deployments.replay.report.summary import Sample, summarise
from deployments.replay.report.table import print_rows

Json = dict[str, Any]
_OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
_NOT_OPENAI = (ValueError, LookupError, TypeError, AttributeError)  # from reading a strange reply


class BenchError(Exception):
    """A request or the whole replay failed, for the reason in the message."""


@dataclass(frozen=True)
class Workload:
    concurrency: int = 8  # dialogues under way at once
    turns: int | None = None  # of each dialogue
    max_tokens: int = 32
    ignore_eos: bool = False
    think_s: float = 0  # the mean pause before a turn
    flatten_tools: bool = False
    model: str | None = None
    timeout_s: float = 600
    is_greedy: bool = True  # If not, the server samples as it does by default.


@dataclass
class Outcome:
    samples: list[Sample] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)  # by reason
    reports_cache: bool = False

    def figures(self) -> Json:
        """Summarise at least one sample."""
        figures: Json = {**summarise(self.samples), "failures": self.failures.total()}
        return figures if self.reports_cache else figures | {"hit_rate": None}


def turns_of(dialogue: Json, workload: Workload) -> list[Json]:
    """Return a request for each answer in a dialogue, or one if it has none or is a request."""
    messages = dialogue["messages"]
    ends = [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]
    if not ends or dialogue.get("is_request"):
        ends = [len(messages)]
    body: Json = {"max_tokens": workload.max_tokens}
    if workload.is_greedy:
        body["temperature"] = 0
    if workload.ignore_eos:  # Not OpenAI's, so it is sent only when asked for.
        body["ignore_eos"] = True
    if workload.flatten_tools:
        messages = [_as_text(message) for message in messages]
    elif dialogue.get("tools"):
        body["tools"] = dialogue["tools"]
    return [body | {"messages": messages[:end]} for end in ends[: workload.turns]]


def _as_text(message: Json) -> Json:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    if message.get("tool_calls"):
        content += json.dumps(message["tool_calls"])
    return {"role": "user" if message["role"] == "tool" else message["role"], "content": content}


async def replay(url: str, dialogues: Sequence[Json], workload: Workload) -> Outcome:
    """Send each dialogue's turns in order. Raise `BenchError` if none was answered."""
    scripts = [turns_of(dialogue, workload) for dialogue in dialogues]
    outcome, console = Outcome(), Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    bar = progress.add_task("Replaying", total=sum(map(len, scripts)))

    async def converse(waiting: Iterator[tuple[int, list[Json]]]) -> None:
        for number, script in waiting:
            pauses = random.Random(number)  # Every server meets the same ones.
            for body in script:
                await asyncio.sleep(workload.think_s * pauses.expovariate(1))
                try:
                    await _ask(http, body | {"model": model}, outcome)
                except (BenchError, httpx.HTTPError, *_NOT_OPENAI) as error:
                    outcome.failures[_explain(error)] += 1
                progress.advance(bar)

    async with _connect(url, workload.timeout_s) as http:
        model = workload.model or await _find_model(http)
        waiting = enumerate(scripts)
        with progress:
            talkers = min(workload.concurrency, len(scripts))
            await asyncio.gather(*(converse(waiting) for _ in range(talkers)))
    if not outcome.samples:
        reasons = "; ".join(reason for reason, _ in outcome.failures.most_common(3))
        raise BenchError(f"no request succeeded: {reasons or 'there are no dialogues'}")
    return outcome


def _connect(url: str, timeout_s: float) -> httpx.AsyncClient:
    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/v1") + "/v1/")
    except httpx.InvalidURL as error:
        raise BenchError(f"bad URL {url!r}: {error}") from None
    if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65535:
        raise BenchError(f"bad URL {url!r}: write it like http://127.0.0.1:8000")
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):  # httpx would quote it in its error.
        raise BenchError("OPENAI_API_KEY has characters that a header cannot hold")
    return httpx.AsyncClient(
        base_url=base,
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, 10)),
        # Waiting for a connection would count as the server's time, and so would a proxy. An
        # idle connection is not kept, since the server may close it just as a turn begins.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    )


async def _find_model(http: httpx.AsyncClient) -> str:
    try:
        response = await http.get("models")
        await _check_status(response)
        return str(response.json()["data"][0]["id"])
    except (BenchError, httpx.HTTPError, *_NOT_OPENAI) as error:
        raise BenchError(f"no model found at {http.base_url}models: {_explain(error)}") from None


async def _ask(http: httpx.AsyncClient, body: Json, outcome: Outcome) -> None:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    arrival, first, usage = time.perf_counter(), None, None
    async with http.stream("POST", "chat/completions", json=body) as response:
        await _check_status(response)
        async for line in response.aiter_lines():
            name, _, data = line.partition(":")
            if name != "data" or data.strip() in ("", "[DONE]"):
                continue
            chunk = json.loads(data)
            if chunk.get("error"):
                raise BenchError(f"the stream broke: {_quote(json.dumps(chunk['error']))}")
            if first is None and any(map(_has_output, chunk.get("choices") or [])):
                first = time.perf_counter()
            usage = chunk.get("usage") or usage
    if first is None or not usage or int(usage["prompt_tokens"]) < 1:
        raise BenchError(f"the stream ended without {'usage' if first else 'an answer'}")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    outcome.reports_cache |= cached is not None  # Some servers leave out a zero.
    tokens = int(usage["prompt_tokens"]), int(cached or 0), int(usage["completion_tokens"])
    outcome.samples.append(Sample(arrival, first - arrival, time.perf_counter() - arrival, *tokens))


def _has_output(choice: Json) -> bool:
    """A chunk with only the role does not count: some servers send it before they compute."""
    delta = choice.get("delta") or {}
    return bool(choice.get("finish_reason")) or any(map(delta.get, _OUTPUT_FIELDS))


async def _check_status(response: httpx.Response) -> None:
    if not response.is_success:
        await response.aread()
        hint = " (is OPENAI_API_KEY right?)" if response.status_code in (401, 403) else ""
        raise BenchError(f"HTTP {response.status_code}{hint}: {_quote(response.text)}")


def _quote(text: str) -> str:
    """Keep a server's text short, and unable to steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in text[:300])


def _explain(error: Exception) -> str:
    if isinstance(error, BenchError):
        return str(error)
    if isinstance(error, httpx.HTTPError):
        return f"{type(error).__name__} {_quote(str(error))}".strip()
    return "the reply is not in OpenAI's format"


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter("must be a finite number")
    return value


def bench_command(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")],
    data: Annotated[Path, typer.Argument(help="OpenAI messages, ShareGPT or an OpenAI batch.")],
    dialogues: Annotated[
        int | None, typer.Option(min=1, help="Replay only the first so many.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Dialogues under way at once.")] = 8,
    turns: Annotated[int | None, typer.Option(min=1, help="Of each dialogue, at most.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="In each answer.")] = 32,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Make every answer as long as --max-tokens.")
    ] = False,
    think_time: Annotated[
        float, typer.Option(min=0, callback=_finite, help="Mean seconds before a turn.")
    ] = 0,
    flatten_tools: Annotated[
        bool, typer.Option("--flatten-tools", help="Send tool calls and results as plain text.")
    ] = False,
    model: Annotated[str | None, typer.Option(help="By default, the server's first.")] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, callback=_finite, help="Seconds of silence that fail.")
    ] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Replay dialogues against an OpenAI-compatible server. A key comes from OPENAI_API_KEY."""
    workload = Workload(
        concurrency, turns, max_tokens, ignore_eos, think_time, flatten_tools, model, timeout
    )
    logging.basicConfig(format="warmslot: %(message)s")
    try:
        outcome = asyncio.run(replay(url, read_dialogues(data)[:dialogues], workload))
    except (BenchError, OSError, ValueError) as error:
        typer.echo(f"warmslot: {error}", err=True)
        raise typer.Exit(1) from None
    print_rows([outcome.figures()], as_json)
    for reason, count in outcome.failures.most_common(5):
        typer.echo(f"{count} failed: {reason}", err=True)
    if not outcome.reports_cache:
        typer.echo("The server reports no cached_tokens, so the hit rate is unknown.", err=True)
