"""Tokenising in windows gives what one call gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from deployments.api import windows
from tests.resources import ROOT

PROSE = (ROOT / "docs/architecture.md").read_text()
RUNS = [" ", "-", "\n", "1", "12", "é", "🦙", "ab", " a", "<|im_end|>", "\r\n", "語"]
stretches = st.one_of(
    st.builds(lambda at, length: PROSE[at:][:length], st.integers(0, 9000), st.integers(1, 5000)),
    st.builds(str.__mul__, st.sampled_from(RUNS), st.integers(1, 5000)),
)


def trained(model, trainer, **parts):
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.train_from_iterator([*PROSE.splitlines(), *(run * 40 for run in RUNS)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


@pytest.fixture(scope="module", params=["SmolLM2", "no words", "digits in threes", "unigram"])
def tokenizer(request, model):
    options = {"vocab_size": 600, "special_tokens": ["<s>", "</s>", "<|im_end|>"]}
    bpe = models.BPE(), trainers.BpeTrainer(**options, show_progress=False)
    if request.param == "no words":  # As Llama 2's: the whole text is merged as one word.
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        return trained(*bpe, normalizer=normalizers.Sequence(spaces))
    if request.param == "digits in threes":
        split = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)"), "isolated")
        return trained(*bpe, pre_tokenizer=split)
    if request.param == "unigram":
        trainer = trainers.UnigramTrainer(**options, unk_token="<s>", show_progress=False)
        return trained(models.Unigram(), trainer, pre_tokenizer=pre_tokenizers.Metaspace())
    return model.tokenizer


@settings(max_examples=40)
@given(parts=st.lists(stretches, min_size=3, max_size=8), add_special_tokens=st.booleans())
def test_windows_give_the_tokens_and_offsets_of_one_call(tokenizer, parts, add_special_tokens):
    text = "".join(parts)
    whole = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "WINDOW", 4096)
        assert windows.encode(tokenizer, text, add_special_tokens, 10**6) == whole.ids
        starts = windows.token_starts(tokenizer, text, add_special_tokens)
    assert starts == [start for start, _ in whole.offsets]
