"""Lists what a user's program can depend on, one line for each thing.

`release.txt` holds these lines as the last release gave them. A later version may add lines, and
may lose none. To extend the file at a release: python -m tests.promises.surface
"""

import json
from pathlib import Path

import typer.main
from typer.testing import CliRunner

from benchmarks.server import serve_run, wait_until
from deployments import cli
from deployments.config import LocalSettings

FOLDER = Path(__file__).parent
RELEASE = FOLDER / "release.txt"
_FROM_THE_SERVER = {"date", "server", "content-length", "transfer-encoding"}
_TOOL = {"name": "now", "parameters": {"type": "object"}}
_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 40, "temperature": 0}
_TEXT = {"prompt": "Hi there", "max_tokens": 2, "logprobs": 1, "echo": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_SCORED = _CHAT | {"max_tokens": 2, "logprobs": True, "top_logprobs": 1}
_CALLING = _CHAT | {"tools": [{"type": "function", "function": _TOOL}], "tool_choice": "required"}
_REQUESTS = [
    *[("POST", "/v1/chat/completions", body) for body in (_SCORED, _CALLING)],
    *[("POST", "/v1/chat/completions", body | _STREAM) for body in (_SCORED, _CALLING)],
    ("POST", "/v1/chat/completions", _CHAT | {"best_of": 2}),
    *[("POST", "/v1/completions", body) for body in (_TEXT, _TEXT | _STREAM)],
    ("POST", "/tokenize", {"prompt": "Hi"}),
    ("POST", "/detokenize", {"tokens": [5]}),
    ("POST", "/route", {"prompt": "Hi"}),
    *[("GET", path, None) for path in ("/v1/models", "/health", "/replicas", "/slots")],
    ("DELETE", "/cache", None),
]


def settings():
    for name, field in LocalSettings.model_fields.items():
        yield f"setting {name} = {json.dumps(field.default)}"
    for name, schema in LocalSettings.model_json_schema()["properties"].items():
        yield from (f"setting {name} takes {value}" for value in schema.get("enum", ()))


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            yield from (f"command {name} {flag}" for flag in parameter.opts if is_option)
    arguments = ["simulate", str(FOLDER / "recording_1.jsonl"), "--json"]
    runs = json.loads(CliRunner().invoke(cli.app, arguments).stdout)
    yield from (f"command simulate prints {field}" for field in _fields(runs))
    yield from (f"command simulate runs {run['policy']}" for run in runs)


def routes(server):
    document = server.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield f"route {route}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            for field in _properties(body.get("schema", {}), document["components"]["schemas"]):
                yield f"route {route} takes {field}"


def replies(server):
    for method, path, body in _REQUESTS:
        reply = server.http.request(method, path, json=body)
        start = f"reply {method} {path} {reply.status_code}"
        yield from (f"{start} header {n}" for n in reply.headers if n not in _FROM_THE_SERVER)
        if body and body.get("stream"):
            events = [json.loads(n[6:]) for n in reply.iter_lines() if n.startswith("data: {")]
            yield from (f"{start} streams {f}" for event in events for f in _fields(event))
        else:
            yield from (f"{start} has {field}" for field in _fields(reply.json()))


def log(server):
    server.complete("Hi").raise_for_status()
    line = wait_until(lambda: [n for n in server.log.splitlines() if '"total_s"' in n])[0]
    entry = json.loads(line[line.index("{") : line.rindex("}") + 1])
    yield from (f"log has {field}" for field in entry)


def metrics(server):
    for sample in server.samples():
        if sample.name.startswith("warmslot_"):
            varying = {"replica", "ingress", "le"}
            labels = [k if k in varying else f"{k}={v}" for k, v in sorted(sample.labels.items())]
            yield from (f"metric {sample.name} {label}" for label in labels)


def _fields(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    # A completion's alternatives are keyed by the model's own tokens.
    elif isinstance(value, dict) and not path.endswith("[].logprobs.top_logprobs[]"):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
    else:
        yield path.lstrip(".")


def _properties(schema, definitions, path=""):
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for form in schema.get("anyOf", ()):
        yield from _properties(form, definitions, path)
    if "items" in schema:
        yield from _properties(schema["items"], definitions, f"{path}[]")
    for name, inner in schema.get("properties", {}).items():
        yield (field := f"{path}.{name}".lstrip("."))
        yield from _properties(inner, definitions, field)


def released(kind):
    return {line for line in RELEASE.read_text().splitlines() if line.startswith(f"{kind} ")}


if __name__ == "__main__":
    with serve_run(replicas=1) as running:
        served = [line for part in (routes, replies, log, metrics) for line in part(running)]
    lines = {*RELEASE.read_text().splitlines(), *settings(), *commands(), *served}
    RELEASE.write_text("".join(f"{line}\n" for line in sorted(lines)))
