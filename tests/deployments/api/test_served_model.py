import dataclasses
import json
import shutil
from unittest.mock import Mock

import pytest

from cache.hashing import BlockHasher
from deployments.api.chat.conversation import Conversation
from deployments.api.errors import ApiError
from deployments.api.openai.endpoints import engine_request
from deployments.api.served_model import ServedModel
from deployments.api.windows import WINDOW
from deployments.protocol import Sampling
from tests.deployments.api.scripted import HELLO
from tests.resources import ROOT


@pytest.fixture
def folder(model_dir, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_dir / name, tmp_path / name)
    return tmp_path


def load(folder):
    return ServedModel.load(folder, "m", 64, BlockHasher(4))


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_stop_tokens_come_from_tokenizer_and_both_configs(folder):
    edit(folder / "config.json", eos_token_id=7)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 9]}')
    assert load(folder).stop_tokens == {2, 7, 0, 9}


@pytest.mark.parametrize("keep", [[], ["config.json"], ["config.json", "tokenizer_config.json"]])
def test_a_folder_without_a_tokenizer_is_refused(folder, keep):
    for path in folder.iterdir():
        if path.name not in keep:
            path.unlink()
    with pytest.raises(ValueError, match="no usable tokenizer"):
        load(folder)


def test_the_vocabulary_size_may_be_in_a_text_config(folder):
    edit(folder / "config.json", text_config={"vocab_size": 50000}, vocab_size=49152)
    assert load(folder).vocab_size == 49152
    (folder / "config.json").write_text('{"text_config": {"vocab_size": 50000}}')
    assert load(folder).vocab_size == 50000


def test_the_generation_config_gives_defaults_that_a_request_overrides(folder):
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(defaults | {"min_p": 0.05}))
    body = b'{"prompt": "a", "seed": 1, "top_p": 1, "top_k": null}'
    expected = Sampling(0.6, 1, 1, top_k=20, min_p=0.05, repetition_penalty=1.1)
    assert engine_request(json.loads(body), load(folder), "id").sampling == expected


def test_a_bad_default_stops_the_start(folder):
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p"):
        load(folder)


def test_code_in_the_folder_is_not_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('ran')")
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", "custom.T"]})
    assert load(folder).encode("Hello", add_special_tokens=False) == [19556]


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('roles must alternate') }}", "alternate")],
)
def test_a_missing_or_failing_template_is_a_bad_request(folder, template, message):
    edit(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(ApiError, match=message) as refusal:
        load(folder).planner.plan(Conversation(HELLO))
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


def test_only_the_beginning_of_a_huge_text_is_tokenised(model):
    spy = Mock(wraps=model.tokenizer)
    assert dataclasses.replace(model, tokenizer=spy).encode("word " * 400_000, False) is None
    assert 0 < sum(len(call.args[0][0]) for call in spy.encode_batch.call_args_list) <= 2 * WINDOW


def test_a_long_text_of_few_tokens_is_tokenised_whole(model):
    text = ("#" * 64 + "\n") * 100
    assert model.encode(text, False) == model.tokenizer.encode(text).ids


def test_the_tokens_are_those_of_the_models_own_file(model):
    assert model.encode("Steps:\n\n1. Mix", False) == [21831, 42, 1116, 33, 30, 18212]


def test_no_step_of_the_file_is_lost_but_the_configs_tokens_are_added(folder):
    edit(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    edit(folder / "tokenizer_config.json", additional_special_tokens=["<|NEW|>"])
    model = load(folder)
    assert model.encode("HELLO<|NEW|>", False) == [*model.encode("hello", False), 49152]


def test_a_model_with_only_a_sentencepiece_file_is_served(tmp_path):
    import sentencepiece

    lines = (ROOT / "docs/architecture.md").read_text().splitlines()
    with (tmp_path / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 600, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, **options
        )
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 600}')
    own = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    request = engine_request(
        json.loads(b'{"prompt": "The router \\u00e9 123"}'), load(tmp_path), "id"
    )
    assert (list(request.prompt), request.stop_tokens) == (own.encode("The router é 123"), {2})
