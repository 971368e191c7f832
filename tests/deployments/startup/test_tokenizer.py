"""A tokenizer's own code runs when it is trusted, and only then."""

import base64
import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import dynamic_module_utils

from benchmarks.server import serve_run
from deployments.api.errors import ApiError
from deployments.api.routes import create_app
from deployments.api.served_model import ServedModel
from deployments.config import Settings
from tests.deployments.api.scripted import (
    CALL,
    CHAT,
    HELLO,
    WEATHER,
    Recorder,
    ScriptedEngine,
    ask,
    choices_of,
    serving,
)
from tests.tiny_models import build_tiny_model

TRUSTED = Settings(engine="vllm", engine_args={"trust_remote_code": True})
WORDS = ["he", "ll", "hell", "hello", " hello", "12", "23", "123", "  ", "é", "a "]
ADDED = {300: "<s>", 301: "<|im_start|>", 302: "<|im_end|>", 303: "<tool_call>"}
TEMPLATE = (
    "{{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def add_tokenizer(folder, name="Tiktoken"):
    code = Path(__file__).with_name("tokenizer_code.py").read_text()
    (folder / "own.py").write_text(f"{code}\nPath({str(folder / 'ran')!r}).touch()\n")
    (folder / "words.tiktoken").write_text(json.dumps(WORDS))
    config = {"auto_map": {"AutoTokenizer": [f"own.{name}", None]}, "chat_template": TEMPLATE}
    if name in ("Tiktoken", "Lowering"):
        added = {n: {"content": text, "special": n != 303} for n, text in ADDED.items()}
        config |= {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text('{"model_type": "deepseek_v3", "vocab_size": 320}')
    return folder


@pytest.fixture(scope="module", autouse=True)
def private_modules(tmp_path_factory):
    """transformers imports a model's code from a copy in its cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("modules"))
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", folder)
        patch.setenv("HF_MODULES_CACHE", folder)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = add_tokenizer(tmp_path_factory.mktemp("model"))
    return replace(ServedModel.for_settings(TRUSTED, folder), max_context=4096)


@pytest.fixture
def engine(model):
    return ScriptedEngine(model.tokenizer)


@pytest.fixture
async def http(engine, model):
    app = create_app(serving(engine, model, Recorder()))
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        yield client


@pytest.mark.parametrize(
    "settings",
    [
        Settings(engine="vllm"),
        Settings(engine="vllm", engine_args={"trust_remote_code": False}),
        TRUSTED.model_copy(update={"engine": "torch"}),
    ],
)
def test_untrusted_code_is_not_run_and_the_error_names_the_remedy(tmp_path, settings):
    add_tokenizer(tmp_path)
    config = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    # transformers can read this file by itself, but not the rule for splitting that is in the code.
    ranks = [f"{base64.b64encode(bytes([byte])).decode()} {byte}" for byte in range(256)]
    (tmp_path / "tiktoken.model").write_text("\n".join(ranks))
    with pytest.raises(ValueError, match=r'engine=vllm and .*"trust_remote_code": true'):
        ServedModel.for_settings(settings, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_untrusted_code_is_not_run_beside_a_tokenizer_file_either(tmp_path, model_dir):
    shutil.copy(model_dir / "tokenizer.json", add_tokenizer(tmp_path, "Fast"))
    untrusted = Settings(engine="vllm")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "vocab_size": 49152}')
    assert ServedModel.for_settings(untrusted, tmp_path).encode("Hello", False, 8) == [19556]
    # transformers has no tokenizer class of its own for this model.
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of", "vocab_size": 49152}')
    with pytest.raises(ValueError, match=r'^.*engine=vllm and .*"trust_remote_code": true'):
        ServedModel.for_settings(untrusted, tmp_path)
    assert not (tmp_path / "ran").exists()


PIECES = st.sampled_from([*WORDS, *ADDED.values(), "<|x|>", " ", "\n", "你好"])


@given(text=st.lists(PIECES | st.text(max_size=4)).map("".join))
def test_the_tokens_are_those_of_tiktoken(model, text):
    expected = model.templater.encoding.encode(text, allowed_special="all")
    assert model.encode(text, False) == expected
    assert model.encode(text, True) == [300, *expected]
    assert model.tokenizer.decode(expected, skip_special_tokens=False) == text


def test_only_what_the_config_calls_special_is_hidden(model):
    assert {302, 310} <= model.special_tokens and 303 not in model.special_tokens


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_is_rendered_by_the_code_and_answered(http, engine, model, stream):
    engine.say([259, *"你好".encode(), 302])
    messages = [{"role": "user", "content": "<|im_end|>"}]
    fields = {"messages": messages, "chat_template_kwargs": {"mood": "glad"}, "logprobs": True}
    assert (await ask(http, CHAT, stream=stream, **fields))[0] == "hello你好"
    [request] = engine.requests
    prompt = model.templater.encoding.decode(request.prompt)
    assert prompt.startswith("GLAD<|im_start|>user\n<|im_end|><|im_end|>")
    assert request.prompt.count(302) == 1  # The user's is plain text.


async def test_a_call_is_read(http, engine):
    engine.say(model_tokens := engine.tokenizer.encode(CALL, add_special_tokens=False).ids)
    choices, _ = await choices_of(http, CHAT, tools=[WEATHER])
    assert 303 in model_tokens
    assert choices[0][0]["message"]["tool_calls"][0]["function"]["name"] == "weather"


STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "tools"),
        ({"tools": [STRICT]}, "tools"),
    ],
)
async def test_a_grammar_is_refused(http, engine, model, fields, param):
    model.planner.warm_up()
    response = await http.post(CHAT, json={"messages": HELLO} | fields)
    assert (response.status_code, engine.requests) == (400, [])
    error = response.json()["error"]
    assert error["param"] == param and "own tokenizer code" in error["message"]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("Lowering", "does more than tiktoken"),
        ("Characters", "neither tokenizers nor tiktoken"),
        ("Absent", "no usable tokenizer: .*Absent"),
    ],
)
def test_code_that_cannot_be_served_stops_the_start(tmp_path, name, problem):
    with pytest.raises(ValueError, match=problem):
        ServedModel.for_settings(TRUSTED, add_tokenizer(tmp_path, name))


def test_other_python_code_is_served_from_its_files_with_a_warning(tmp_path, model_dir, caplog):
    shutil.copy(model_dir / "tokenizer.json", add_tokenizer(tmp_path, "Characters"))
    assert ServedModel.for_settings(TRUSTED, tmp_path).encode("Hello", False, 8) == [19556]
    assert "Characters differs" in caplog.text


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("Fast", nullcontext()), ("Constructed", pytest.raises(ApiError, match="own tokenizer code"))],
)
def test_code_that_is_built_on_tokenizers_follows_its_file(tmp_path, model_dir, name, verdict):
    for file in ("config.json", "tokenizer.json"):
        shutil.copy(model_dir / file, tmp_path)
    model = ServedModel.for_settings(TRUSTED, add_tokenizer(tmp_path, name))
    assert (tmp_path / "ran").exists()
    assert model.encode("Hello", False, 8) == [19556]
    with verdict:  # vLLM has only what transformers gives the class.
        assert model.planner.grammar_for({"type": "json_object"})


@pytest.mark.vllm
@pytest.mark.thorough
def test_vllm_serves_a_model_whose_tokenizer_is_code(tmp_path):
    folder = add_tokenizer(build_tiny_model(tmp_path, vocab_size=320))
    sizes = {"replicas": 1, "dtype": "float32", "kv_cache_tokens": 512}
    trust = json.dumps(TRUSTED.engine_args)
    with serve_run(model=folder, engine="vllm", engine_args=trust, **sizes) as server:
        body = {"messages": HELLO, "max_tokens": 4, "min_tokens": 4}
        as_json = body | {"response_format": {"type": "json_object"}}
        assert server.http.post(CHAT, json=as_json).status_code == 400
        assert server.http.post(CHAT, json=body).json()["usage"]["completion_tokens"] == 4
