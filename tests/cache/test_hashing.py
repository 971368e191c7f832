import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache.hashing import BlockHasher, count_held, count_shared

tokens = st.lists(st.integers(0, 2), max_size=20)
both_hashes = pytest.mark.parametrize("algorithm", ["sha256", "murmur3"])


@both_hashes
@given(tokens, tokens)
def test_chains_agree_exactly_as_far_as_their_tokens(algorithm, first, second):
    hasher = BlockHasher(2, algorithm)
    ours, theirs = hasher.hash(first), hasher.hash(second)
    same = [n for n in range(min(len(first), len(second)) + 1) if first[:n] == second[:n]][-1] // 2
    assert len(set(ours) & set(theirs)) == same
    assert count_shared(ours, theirs) == count_held(ours, set(theirs)) == same


@given(tokens, tokens)
def test_extending_a_chain_equals_hashing_it_whole(head, tail):
    hasher = BlockHasher(4)
    chain = hasher.hash(head, "salt")
    hasher.extend(chain, head + tail, "salt")
    assert chain == hasher.hash(head + tail, "salt")


@both_hashes
def test_the_root_covers_block_size_and_salt(algorithm):
    salts = ["", "a", "a\0", "\ud800"]
    assert len({BlockHasher(n, algorithm).root(salt) for n in (1, 2) for salt in salts}) == 8
