"""`warmslot check`, and the files that replace a model's templates."""

import gzip
import json
import shutil

import pytest
from transformers import dynamic_module_utils
from typer.testing import CliRunner

from deployments.api.chat.conversation import Conversation
from deployments.api.served_model import ServedModel
from deployments.app import resolve
from deployments.cli import app
from deployments.config import Settings
from deployments.engines.vllm_engine import start as vllm_start
from tests.deployments.api.chat.models import ASK, TOOLS, hermes, read
from tests.deployments.startup.test_tokenizer import add_tokenizer
from tests.resources import ROOT, real_template

FIELDS = {
    "thinking": {"open": "<mull>", "close": "</mull>"},
    "tool_calls": {
        "open_pattern": r"<do (?P<name>\w+)>",
        "close": "</do>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    },
    "content": {"close": "<|im_end|>"},
}
DECLARED = {"start_anchor": "<|im_start|>assistant\n", "fields": FIELDS}
NO_FULL = "none of its layers has full attention"


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)])


def report(*arguments):
    result = check(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def folder(model_dir, tmp_path):
    """The test model without its weights."""
    for file in model_dir.glob("*.json"):
        shutil.copy(file, tmp_path)
    return tmp_path


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "expected", "num_warnings"),
    [
        ("Qwen3.5-4B", [True, True, True, False], 0),
        ("Qwen-Qwen2.5-7B-Instruct", [True, False, True, True], 0),
        ("CohereForAI-c4ai-command-r-plus-tool_use", [False, False, False, False], 2),
    ],
)
def test_a_template_gets_its_verdict(folder, name, expected, num_warnings):
    real_template(name)
    found = report(folder, "--chat-template", ROOT / ".templates" / f"{name}.jinja")
    keys = ("tool_calls", "reasoning", "append_only", "keeps_earlier_turns")
    assert ([found[key] for key in keys], len(found["warnings"])) == (expected, num_warnings)


def test_each_engine_says_whether_it_runs_the_model(folder):
    assert report(folder)["engines"]["torch"] == {
        "runs": True,
        "tiers": ["device", "ram", "disk"],
        "note": "",
    }
    assert "the template knows no tools" in check(folder).output
    edit(folder / "config.json", model_type="gemma2", sliding_window=64)
    engines = report(folder)["engines"]
    assert (engines["torch"]["runs"], engines["vllm"]["tiers"]) == (
        False,
        ["device", "ram", "disk"],
    )
    assert "gemma2" in engines["torch"]["note"]
    edit(folder / "config.json", model_type="mistral")
    [line] = [line for line in check(folder).output.splitlines() if line.startswith("  vllm")]
    assert "with these tiers: device (" in line and NO_FULL in line


def layers(*kinds):
    return {"layer_types": kinds, "num_hidden_layers": len(kinds)}


# As checkpoints have them: what is left out is up to the family's class in transformers.
@pytest.mark.parametrize(
    ("model_type", "fields", "problem"),
    [
        ("gpt2", {"n_head": 12}, None),
        ("qwen2", {"sliding_window": 4096, "use_sliding_window": False}, None),
        ("mistral", {"sliding_window": None}, None),
        ("deepseek_v32", {}, None),
        ("glm_moe_dsa", {}, None),
        ("gemma2", {"sliding_window": 4096}, None),
        ("gemma3", {"text_config": {"model_type": "gemma3_text", "sliding_window": 1024}}, None),
        ("gemma4", {}, None),
        ("gpt_oss", {"sliding_window": 128}, None),
        ("qwen3_5", {"text_config": layers("linear_attention", "full_attention")}, None),
        ("jamba", {"attn_layer_period": 8, "sliding_window": None}, None),
        ("nemotron_h", {"hybrid_override_pattern": "M-M*", "num_hidden_layers": 4}, None),
        ("granitemoehybrid", layers("mamba", "attention"), None),
        ("falcon_h1", {}, None),
        ("zamba2", {}, None),
        ("lfm2", layers("conv", "full_attention"), None),
        ("llama4_text", {"attention_chunk_size": None}, None),
        ("step5", {}, None),
        ("unheard_of", {}, None),
        ("unheard_of", layers("sliding_attention", "new_attention"), None),
        ("unheard_of", {"sliding_window": 512, "sliding_window_pattern": 4}, None),
        ("unheard_of", {"sliding_window": 512}, NO_FULL),
        ("mistral", {}, NO_FULL),
        ("phi3", {"sliding_window": 2047}, NO_FULL),
        ("gemma3_text", layers("sliding_attention", "sliding_attention"), NO_FULL),
        ("mamba2", {}, NO_FULL),
        ("falcon_mamba", {}, NO_FULL),
        ("nemotron_h", {"hybrid_override_pattern": "M-ME", "num_hidden_layers": 4}, NO_FULL),
        ("granitemoehybrid", layers("mamba", "mamba"), NO_FULL),
        ("llama4", {"text_config": {"model_type": "llama4_text"}}, "attend in chunks"),
        ("deepseek_v4", {}, "cannot be stored"),
        ("glm5_next", {}, "cannot be stored"),
        ("step5", {"sparse_config": {"enabled": True}}, "cannot be stored"),
        ("unheard_of", {"param_sink_number": 128}, "cannot be stored"),
    ],
)
def test_vllms_tiers_are_foreseen_from_the_config(
    tmp_path, monkeypatch, model_type, fields, problem
):
    monkeypatch.setattr(vllm_start, "is_installed", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | fields))
    support = vllm_start.support(tmp_path)
    assert support.tiers == (("device",) if problem else ("device", "ram", "disk"))
    assert support.runs is None and (problem or "not installed") in support.note


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("architecture", "runs"),
    [("LlamaForCausalLM", True), ("HeliumForCausalLM", None), ("UnheardOfForCausalLM", False)],
)
def test_vllm_is_asked_whether_it_runs_the_model(folder, architecture, runs):
    edit(folder / "config.json", architectures=[architecture])
    assert vllm_start.support(folder).runs is runs


@pytest.mark.parametrize("name", ["Tiktoken", "Fast"])
def test_a_tokenizers_own_code_runs_only_with_the_flag(folder, monkeypatch, name):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(folder / "modules"))
    # Our engine runs this family, and transformers has a tokenizer class for it.
    edit(folder / "config.json", model_type="qwen2", architectures=["Qwen2ForCausalLM"])
    if needs_code := name == "Tiktoken":
        for file in folder.glob("*.json"):
            if file.name != "config.json":
                file.unlink()
    result = check(add_tokenizer(folder, name))
    assert (result.exit_code, "--trust-remote-code" in result.output) == (needs_code, needs_code)
    assert not (folder / "ran").exists()
    engines = report(folder, "--trust-remote-code")["engines"]
    assert (folder / "ran").exists()
    assert engines["torch"]["runs"] is not needs_code, engines["torch"]["note"]
    assert engines["vllm"]["tiers"] == ["device", "ram", "disk"]


def test_a_start_warns_of_a_template_that_is_not_understood(folder, capsys):
    resolve(Settings(model=str(folder), device="cpu"))
    assert "warning" not in capsys.readouterr().err
    (file := folder / "odd.jinja").write_text(real_template("MiniMax-M3"))
    resolve(Settings(model=str(folder), device="cpu", chat_template=str(file)))
    assert "warmslot: warning: the chat template's tool calls" in capsys.readouterr().err


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: json.dumps({"chat_template": text}).encode(),
    ],
    ids=["windows", "utf-16 and gzip", "inside json"],
)
def test_a_template_is_read_however_it_was_saved(folder, save):
    (file := folder / "saved").write_bytes(
        save("Said:\n{{ messages[0].content }}{% set _ = 0 %}\n \n\n")
    )
    model = ServedModel.for_settings(Settings(chat_template=str(file)), folder)
    assert model.planner.plan(Conversation(ASK)).text == "Said:\nWeather in Oslo?"


@pytest.mark.parametrize(
    ("option", "text", "cause"),
    [
        ("--chat-template", None, "cannot read"),
        ("--chat-template", " \n", "holds no Jinja template"),
        ("--chat-template", "\n{% for %}", "line 2"),
        ("--response-template", "{", "line 1"),
        ("--response-template", '{"fields": {"content": {"shut": 1}}}', "shut"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(folder, option, text, cause):
    if text is not None:
        (folder / "bad").write_text(text)
    result = check(folder, option, folder / "bad")
    assert result.exit_code == 1
    assert cause in result.output and str(folder / "bad") in result.output


@pytest.mark.parametrize("is_own", [True, False], ids=["the model's", "the setting"])
def test_a_response_template_says_how_replies_are_read(folder, is_own):
    (file := folder / "response.json").write_text(json.dumps(DECLARED))
    if is_own:
        edit(folder / "tokenizer_config.json", response_template=DECLARED)
    settings = Settings(response_template=None if is_own else str(file))
    plan = ServedModel.for_settings(settings, folder).planner.plan(Conversation(ASK, TOOLS))
    reply = '<mull> Hm. </mull>\nOne moment.\n<do weather>{"city": "Oslo"}</do>'
    assert read(plan.parser(), reply) == ("Hm.", "One moment.", [("weather", '{"city": "Oslo"}')])
    for broken in ("<do weather>{Oslo}</do> Sorry.", "<do other>{}</do>"):
        assert read(plan.parser(), [broken]) == ("", broken, [])


def test_a_response_template_that_is_not_json_is_called_so(folder):
    (file := folder / "response.json").write_text("{'version': 1}")
    with pytest.raises(ValueError, match=r"response\.json is not JSON: .* line 1"):
        ServedModel.for_settings(Settings(response_template=str(file)), folder)


def test_a_models_response_template_of_a_later_version_is_passed_over(folder, caplog):
    edit(folder / "tokenizer_config.json", response_template=DECLARED | {"version": 2})
    assert ServedModel.for_settings(Settings(), folder).planner.declared is None
    assert "version: 2" in caplog.text


def test_a_response_template_that_agrees_with_the_chat_template_costs_no_streaming(folder):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    declared = DECLARED | {"fields": {"tool_calls": calls, "content": FIELDS["content"]}}
    source = real_template("Qwen-Qwen2.5-7B-Instruct")
    edit(folder / "tokenizer_config.json", chat_template=source, response_template=declared)
    plan = ServedModel.for_settings(Settings(), folder).planner.plan(Conversation(ASK, TOOLS))
    assert plan.parser().feed(hermes("weather", {"city": "o" * 99})[:-40])
