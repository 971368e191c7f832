from hypothesis import given
from hypothesis import strategies as st

from cache.hashing import BlockHasher, count_held, pack_hashes, unpack_hashes
from cache.keys import KeySet, shorten

HASHES = [*BlockHasher(1).hash(range(600)), bytes(32)]
PLACES = st.integers(0, len(HASHES))


@given(st.lists(st.tuples(st.booleans(), PLACES, PLACES), max_size=8))
def test_a_key_set_is_a_set(changes):
    keys, expected = KeySet(), set()
    for adds, start, stop in changes:
        (keys.update if adds else keys.remove)(HASHES[start:stop] * 2)
        (expected.update if adds else expected.difference_update)(HASHES[start:stop])
        assert {block for block in HASHES if block in keys} == expected
        assert (sorted(keys), len(keys)) == (sorted(shorten(expected)), len(expected))


@given(PLACES, PLACES, st.integers(1, 20))
def test_it_counts_a_prefix_as_for_any_set(num_held, start, width):
    keys, held = KeySet(), set(HASHES[:num_held])
    keys.update(held)
    assert keys.count_held(HASHES, start, width) == count_held(HASHES, held, start, width)


@given(PLACES, PLACES, st.booleans())
def test_packed_hashes_come_back_whatever_chain_they_are_like(start, num_shared, goes_on):
    hashes = HASHES[start:]
    like = hashes[:num_shared] + HASHES[:start] * goes_on
    unpacked = unpack_hashes(pack_hashes(hashes), len(hashes), like)
    assert unpacked == hashes
    assert all(ours is theirs for ours, theirs in zip(unpacked[:num_shared], like, strict=False))
