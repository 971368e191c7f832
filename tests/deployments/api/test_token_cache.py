"""Reused tokens and hashes are exactly those of doing it afresh, and only what is new is done."""

from array import array

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from cache.hashing import BlockHasher
from deployments.api import token_cache, windows
from deployments.api.chat.conversation import Conversation, make_call, make_message
from deployments.api.chat_job import plan_chat
from deployments.api.token_cache import TokenCache
from tests.deployments.api.scripted import CHAT, COMPLETIONS, ask
from tests.deployments.api.test_windows import PROSE, tokenizer  # noqa: F401
from tests.families import FAMILIES, TOOLS

ODD = [
    AddedToken("<plain>", normalized=False),
    AddedToken("<right>", normalized=False, rstrip=True),
    AddedToken("<left>", normalized=False, lstrip=True),
    AddedToken("<word>", normalized=False, single_word=True),
    AddedToken("<late>", normalized=True),
    *(
        AddedToken(name, normalized=False)
        for name in ["[in]", "x[in]", "{a}", "{a}b", "#+#", "tag"]
    ),
]
BITS = [" ", "  ", "\n", "a", "x", "b", "12", "é", "e\u0301", "🦙", "<", "#+", "<|im_end|>", "</s>"]


def texts_of(bits):
    return st.lists(st.sampled_from(bits), max_size=12).map("".join)


def edits_of(parts):
    """Each replaces so many parts at some place by others."""
    edit = st.tuples(st.integers(0, 12), st.integers(0, 2), st.lists(parts, max_size=4))
    return st.lists(edit, min_size=2, max_size=6)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(token_cache, "LEAST_PIECE", 2)
    monkeypatch.setattr(token_cache, "PAGE_BLOCKS", 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_edit_of_any_history_gets_fresh_tokens_and_hashes(load_family, family, small_pieces):
    model = load_family(family)

    def turn(number, question, answer, reasoning, calls_tool):
        call_id = f"call{number:05}"
        calls = [make_call(call_id, "write_file", '{"path": "a"}')] if calls_tool else None
        yield make_message("user", question)
        yield make_message("assistant", answer, None, reasoning or None, calls)
        if calls_tool:
            yield make_message("tool", question, call_id=call_id)
            yield make_message("assistant", answer)

    @settings(max_examples=12)
    @given(edits_of(st.tuples(*[texts_of(BITS)] * 3, st.booleans())))
    def check(edits):
        turns = []
        for at, num_removed, added in edits:
            turns[at : at + num_removed] = added
            messages = [message for n, each in enumerate(turns) for message in turn(n, *each)]
            text = plan_chat(
                Conversation([*messages, make_message("user", "?")], TOOLS), model
            ).text
            tokens = model.encode_prompt(text, "salt")
            assert list(tokens) == model.tokenizer.encode(text, add_special_tokens=False).ids
            assert model.hash_prompt(tokens, "salt") == model.hasher.hash(tokens, "salt")

    check()
    assert len(list(model.token_cache._pieces(plan_chat(hello(3), model).text))) >= 3


def hello(num_turns):
    turn = [make_message("user", "Hello"), make_message("assistant", "Hi")]
    return Conversation([*turn * num_turns, turn[0]])


def check_any_text(original):
    odd = Tokenizer.from_str(original.to_str())
    odd.add_tokens(ODD)
    names = [token.content for token in ODD]
    cache = TokenCache(odd, [*names, "</s>"])

    @settings(max_examples=150)
    @given(edits_of(st.sampled_from(BITS + names) | texts_of(BITS + names)))
    def check(edits):
        parts = []
        for at, num_removed, added in edits:
            parts[at : at + num_removed] = added
            text = "".join(parts)
            assert list(cache.encode(text, "", 1)) == odd.encode(text, add_special_tokens=False).ids

    check()
    assert len(list(cache._pieces("".join(f" a {name}" for name in names)))) == 7


def test_added_tokens_that_strip_or_overlap_change_nothing(tokenizer, small_pieces):  # noqa: F811
    check_any_text(tokenizer)


@pytest.mark.parametrize("scheme", ["always", "first"])
def test_nor_does_the_space_that_sentencepiece_puts_first(scheme, small_pieces):
    t5 = Tokenizer.from_file(hf_hub_download("google-t5/t5-small", "tokenizer.json"))
    t5.pre_tokenizer[1].prepend_scheme = scheme
    check_any_text(t5)


class Counted:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, tokenizer):  # noqa: F811
        self._tokenizer, self.num_chars = tokenizer, 0

    def __getattr__(self, name):
        def counted(texts, *args, **options):
            self.num_chars += sum(map(len, texts))
            return getattr(self._tokenizer, name)(texts, *args, **options)

        return counted if name.startswith("encode_batch") else getattr(self._tokenizer, name)


def chat_of(parts):
    return "".join(f"<|im_start|>user\n{part}<|im_end|>\n" for part in parts)


def test_only_new_and_edited_messages_are_tokenised_and_salts_share_nothing(model):
    counted = Counted(model.tokenizer)
    cache = TokenCache(counted, ["<|im_start|>", "<|im_end|>"])
    parts = [f"{n} {PROSE[n * 100 :][:1000]}" for n in range(60)]
    parts[30] = PROSE * 2  # more than a window

    def cost(parts, salt=""):
        counted.num_chars, text = 0, chat_of(parts)
        assert list(cache.encode(text, salt, 10**6)) == model.tokenizer.encode(text).ids
        return counted.num_chars

    assert len(parts[30]) > windows.WINDOW and cost(parts[:-1]) > 90_000
    assert cost(parts) < 1100
    assert cost([f"The time has changed. {parts[0]}", *parts[1:]]) < 1100
    assert cost([parts[0], *parts[9:]]) < 1100
    assert cost(parts, "another") > 90_000
    assert cache.encode(chat_of(parts), "a third", 1000) is None


@pytest.mark.parametrize("algorithm", ["sha256", "murmur3"])
def test_only_new_pages_are_hashed(model, algorithm, monkeypatch):
    cache, hasher = TokenCache(model.tokenizer, ()), BlockHasher(16, algorithm)
    tokens, chain, hashed = array("I", range(20_500)), BlockHasher.chain, []
    expected = hasher.hash(tokens), hasher.hash(tokens, "another")
    cache.hash(hasher, tokens[:20_000], "")
    monkeypatch.setattr(BlockHasher, "chain", lambda *a: hashed.extend(a[2]) or chain(*a))
    assert (cache.hash(hasher, tokens, ""), len(hashed)) == (expected[0], 20_500 - 19 * 1024)
    assert cache.hash(hasher, tokens, "another") == expected[1]


@pytest.mark.parametrize("max_bytes", [0, 20_000])
def test_it_keeps_to_its_bound(model, max_bytes):
    cache = TokenCache(model.tokenizer, ["<|im_start|>"], max_bytes)
    for first in range(20):
        text = chat_of(PROSE[n * 100 :][:1000] for n in range(first, first + 20))
        assert list(cache.encode(text, "", 10**6)) == model.tokenizer.encode(text).ids
        assert max_bytes - 3000 < cache.entries.num_bytes <= max_bytes


@pytest.mark.parametrize("max_context", [8192])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_request_uses_it_under_its_own_salt(http, services, path):
    counted, parts = (
        Counted(services.backends[0].model.tokenizer),
        [PROSE[n:][:1000] for n in range(5)],
    )
    services.backends[0].model.token_cache = TokenCache(counted, ["<|im_start|>"])
    messages = [make_message("user", part) for part in parts]
    body, costs = {"messages": messages} if path == CHAT else {"prompt": chat_of(parts)}, []
    for salt in "aab":
        counted.num_chars = 0
        await ask(http, path, **body, cache_salt=salt)
        costs.append(counted.num_chars // 1000)
    assert costs == [5, 0, 5]


def test_a_piece_that_is_too_large_to_keep_pushes_out_nothing(model):
    cache = TokenCache(model.tokenizer, (), 5000)
    cache.encode(PROSE[:1000], "", 10**6)
    kept = cache.entries.num_bytes
    cache.encode(PROSE, "", 10**6)
    assert cache.entries.num_bytes == kept > 0
