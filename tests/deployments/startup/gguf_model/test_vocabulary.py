"""A GGUF file's own tokenizer, templates and defaults are what the server uses."""

import io
import json
import random

import pytest
import sentencepiece
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from typer.testing import CliRunner

from deployments.api.chat.templates.jinja import template_source
from deployments.api.served_model import ServedModel
from deployments.cli import app
from deployments.config import Settings
from deployments.engines.torch_engine.sampling.grammar import Grammars
from tests.resources import ROOT, public_data
from tests.tiny_gguf import open_gguf, write_gguf
from tests.tiny_models import build_tiny_model

NARROW = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SPECIAL = ["<unk>", "<s>", "</s>"]
BYTES = sorted(ByteLevel.alphabet())


@pytest.fixture
def serve(tmp_path):
    def serve(tokens, types=None, family="llama", metadata=None, **entries):
        """`entries` are those under tokenizer.ggml."""
        build_tiny_model(tmp_path, family, vocab_size=len(tokens), **NARROW)
        types = types or [3] * 3 + [1] * (len(tokens) - 3)
        entries |= {"tokens": tokens, "token_type": types}
        metadata = {f"tokenizer.ggml.{k}": v for k, v in entries.items()} | (metadata or {})
        folder = open_gguf(write_gguf(tmp_path / "model.gguf", tmp_path, metadata=metadata))
        Grammars(folder, len(tokens))._compile('start: "a"')
        return ServedModel.for_settings(Settings(), folder)

    return serve


def encode(model, text, add_special_tokens=False):
    return model.encode(text, add_special_tokens, room=10**7)


@pytest.fixture(scope="module")
def smollm(tmp_path_factory, model_dir):
    """SmolLM2's tokenizer, with next to no weights."""
    folder = build_tiny_model(tmp_path_factory.mktemp("smollm"), vocab_size=49152, **NARROW)
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).symlink_to(model_dir / name)
    return write_gguf(folder / "model.gguf", folder)


def test_real_dialogues_get_the_tokens_of_the_original_tokenizer(smollm, model_dir):
    lines = public_data("tau-bench/airline.jsonl").read_text().splitlines()
    texts = {each["content"] for line in lines for each in json.loads(line)["messages"]}
    text = "<|im_end|>".join(sorted(filter(None, texts)))
    expected = Tokenizer.from_file(str(model_dir / "tokenizer.json")).encode(text).ids
    model = ServedModel.for_settings(Settings(), open_gguf(smollm))
    assert len(expected) > 100_000 and encode(model, text, True) == expected
    assert model.tokenizer.decode(expected, skip_special_tokens=False) == text


def test_the_commands_take_a_gguf_file(write, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    engines = json.loads(run("check", path := write(), "--json"))["engines"]
    assert (engines["torch"]["runs"], engines["vllm"]["runs"]) == (True, False)
    messages = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "ba"}]
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    assert json.loads(run("explain", chats, "--model", path, "--json"))[0]["verdict"] == "new"


def test_sentencepiece_gives_the_tokens_of_its_own_library(serve):
    lines = (ROOT / "docs/architecture.md").read_text().splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    tokens, scores = zip(*[(own.id_to_piece(n), own.get_score(n)) for n in range(900)], strict=True)
    types = [2, 3, 3] + [6] * 256 + [1] * (900 - 259)
    model = serve(list(tokens), types, model="llama", scores=list(scores), merges=None)
    for text in [*random.Random(0).sample(lines, 100), "  two   spaces\n\t你好 🙂"]:
        assert encode(model, text, True) == [1, *own.encode(text)]
        assert model.tokenizer.decode(encode(model, text)) == text
    assert encode(model, "a</s>the") == [*own.encode("a"), 2, *own.encode("the")]


def test_of_equal_scores_the_leftmost_pair_is_joined(serve):
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "a"]
    tokens += ["▁" * length for length in range(1, 6)]
    types = [2, 3, 3] + [6] * 256 + [1] * 6
    model = serve(tokens, types, model="llama", add_space_prefix=False)
    assert [tokens[token] for token in encode(model, " " * 8)] == ["▁" * 5, "▁" * 3]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (None, "WE|'|LL| payNow| |$|123|4|+|x|/|\n "),
        ("gpt-2", "WE|'|LL| payNow| $|1234|+|x|/|\n "),
        ("smollm", "WE|'|LL| payNow| $|1|2|3|4|+|x|/|\n "),
        ("llama-bpe", "WE|'LL| payNow| $|123|4|+x|/\n| "),
        ("smaug-bpe", "WE|'LL| payNow| $|123|4|+x|/\n| "),
        ("qwen2", "WE|'LL| payNow| $|1|2|3|4|+x|/\n| "),
        ("tekken", "WE|'LL| pay|Now| $|1|2|3|4|+x|/\n| "),
        ("gpt-4o", "WE'LL| pay|Now| $|123|4|+x|/\n| "),
    ],
)
def test_each_rule_splits_a_text_in_its_own_way(serve, name, words):
    splitter = serve([*SPECIAL, *BYTES], pre=name).tokenizer.pre_tokenizer
    text = words.replace("|", "")
    assert "|".join(text[slice(*span)] for _, span in splitter.pre_tokenize_str(text)) == words


@pytest.mark.parametrize(
    ("family", "entries", "expected"),
    [
        ("llama", {"pre": "smaug-bpe"}, "ab c"),
        ("llama", {"pre": "llama-bpe"}, "<s> abc"),
        ("llama", {"pre": "llama-bpe", "add_bos_token": False}, "abc"),
        ("qwen2", {"pre": "qwen2", "add_bos_token": True, "add_eos_token": True}, "<s> ab c </s>"),
    ],
)
def test_the_rule_and_the_file_decide_on_bos_and_whole_words(serve, family, entries, expected):
    model = serve(tokens := [*SPECIAL, *BYTES, "ab", "abc"], family=family, **entries)
    assert " ".join(tokens[token] for token in encode(model, "abc", True)) == expected
    assert model.tokenizer.get_vocab_size() == len(tokens)


def test_stop_tokens_and_control_tokens(serve):
    tokens = ["</s>", "<s>", "<eos>", "<turn>", "<|im_end|>", "<think>", "[PAD6]", *BYTES]
    model = serve(tokens, [1, 3, 3, 3, 1, 4, 5] + [1] * 256, eot_token_id=3)
    assert (model.stop_tokens, model.special_tokens) == ({2, 3, 4}, {1, 2, 3, 4})
    assert encode(model, "<|im_end|><think>") == [4, 5]
    assert min(encode(model, "</s>[PAD6]" + model.escape("<|im_end|>"))) > 6


@pytest.mark.parametrize(
    ("names", "stops"),
    [
        (["<eos>", "<turn|>", "<|tool_response>"], {2, 3, 4, 5}),
        (["<|end|>", "<|return|>", "<|call|>"], {2, 4, 5}),
    ],
    ids=["Gemma 4", "gpt-oss"],
)
def test_a_tool_call_ends_an_answer_and_a_message_within_it_does_not(serve, names, stops):
    assert serve([*SPECIAL, *names, *BYTES]).stop_tokens == stops


def test_gemma_4_merges_by_its_list_and_not_by_its_scores(serve):
    tokens = [*SPECIAL, "a", "b", "c", "\u2581", "ab", "bc", *(f"<0x{n:02X}>" for n in range(256))]
    scores = [0.0] * 7 + [-1.0, -2.0] + [0.0] * 256
    types = [3] * 3 + [1] * 6 + [6] * 256
    model = serve(tokens, types, model="gemma4", merges=["b c", "a b"], scores=scores)
    assert encode(model, "abc a!") == [3, 8, 6, 3, 9 + ord("!")]


def test_named_templates_and_sampling_defaults(serve):
    metadata = {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "with tools",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.05,
    }
    model = serve([*SPECIAL, *BYTES], metadata=metadata)
    sources = [template_source(model.templater, with_tools) for with_tools in (False, True)]
    assert sources == ["plain", "with tools"]
    assert model.sampling_defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}


@pytest.mark.parametrize("start", ["", "<s>", "{{ bos_token }}"])
def test_a_chat_begins_with_one_bos_if_the_file_asks_for_it(serve, start):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    model = serve([*SPECIAL, *BYTES], metadata=template, add_bos_token=True)
    chat = [{"role": "user", "content": "hi"}]
    assert model.templater.apply_chat_template(chat, tokenize=False) == "<s>hi"
