"""A file that is damaged, or needs what is not implemented, gets one message that says why."""

import random
import struct

import gguf
import numpy as np
import pytest

from deployments.app import resolve
from deployments.config import Settings, StartupError
from deployments.engines.torch_engine.model.weights import Weights
from deployments.models.architecture import Matrix, Vector
from deployments.models.registry import read_architecture
from deployments.startup.gguf_model.index import read_index
from tests.tiny_gguf import open_gguf

HUGE = struct.pack("<Q", 2**40)


def refusal(path):
    with pytest.raises(StartupError) as caught:
        open_gguf(path)
    assert "\n" not in str(caught.value)
    assert not list((path.parent / "cache").glob("warmslot/gguf/*")), "a draft was left behind"
    return str(caught.value).replace(str(path.parent), "")  # A test's folder has the test's name.


def overwrite(data, after, skip, new):
    at = data.index(after) + len(after) + skip
    return data[:at] + new + data[at + len(new) :]


DAMAGE = {
    "is empty": lambda data: b"",
    "is not a GGUF file": lambda data: b"GGUX" + data[4:],
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "web page": lambda data: b"<!doctype html>",
    "GGUF version 1,": lambda data: overwrite(data, b"GGUF", 0, b"\1"),
    "it has 6 bytes, and its header goes on": lambda data: data[:6],
    "it has 900 bytes, and its header goes on": lambda data: data[:900],
    "and a tensor goes on": lambda data: data[:-40],
    "counts 1,099,511,627,776 tensors": lambda data: overwrite(data, b"GGUF", 4, HUGE),
    "a list of 1,099,511,627,776 items": lambda data: overwrite(data, b".token_type", 8, HUGE),
    "far too large": lambda data: overwrite(data, b"general.architecture", 4, HUGE),
    "impossible shape": lambda data: overwrite(data, b"attn_q.weight", 4, bytes(8)),
    "unknown type 99": lambda data: overwrite(data, b"attn_q.weight", 20, b"\x63"),
    "out of place": lambda data: overwrite(data, b"attn_q.weight", 20, b"\2"),  # Q8_0 to Q4_0
    "tokens is not UTF-8": lambda data: data.replace(b"<unk>", b"<\xffnk>"),
    "a token twice": lambda data: data.replace("Ċ".encode(), "Ġ".encode()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(write, message):
    path = write()
    path.write_bytes(DAMAGE[message](path.read_bytes()))
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "gemma2"}, "the architecture 'gemma2'"),
        ({"general.type": "adapter"}, "is an adapter file"),
        ({"llama.expert_count": 8}, "a mixture of experts"),
        ({"llama.attention.causal": False}, "bidirectional attention"),
        ({"llama.attention.scale": 0.01}, "its own scale of attention"),
        ({"llama.rope.dimension_count": 8}, "partial rotary"),
        ({"llama.rope.scaling.type": "longrope"}, "the RoPE scaling 'longrope'"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base in /model.gguf is not a finite number"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 2}, "lacks the tensor blk.1.attn_q.weight"),
        ({"llama.block_count": 2**20}, "its tensors cannot make 1048576 layers"),
        ({"llama.attention.key_length": 2**31 - 1}, "key_length is 2147483647"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count is 0"),
        ({"llama.attention.head_count": [4]}, "head_count in /model.gguf is not a whole number"),
        ({"llama.feed_forward_length": 64}, "(96, 64), but the settings imply (64, 64)"),
        ({"tokenizer.ggml.model": "t5"}, "the tokenizer 't5'"),
        ({"tokenizer.ggml.pre": "viking"}, "the pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type is shorter than its vocabulary"),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(write, metadata, message):
    assert message in refusal(write(metadata=metadata))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_v.weight": None}, "lacks the tensor blk.0.attn_v.weight"),
        ({"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "'blk.0.attn_sinks.weight'"),
        ({"output.weight": np.ones((128, 64), np.int8)}, "has the type I8"),
        ({"rope_freqs.weight": np.zeros(8, np.float32)}, "is not all positive"),
    ],
)
def test_a_tensor_that_cannot_be_served_is_named(write, tensors, message):
    assert message in refusal(write(tensors=tensors))


def test_a_big_endian_file(write):
    assert "is big-endian" in refusal(write(format="F32", endianess=gguf.GGUFEndian.BIG))


def test_a_shard_that_is_missing_renamed_or_misnumbered(write, tmp_path):
    first = write(split_max_tensors=5)
    _, second, third = sorted(tmp_path.glob("*.gguf"))
    second.rename(alone := tmp_path / "alone.gguf")
    assert "the shard model-00002-of-00003.gguf is missing" in refusal(first)
    assert "must end in -00002-of-00003.gguf" in refusal(alone)
    third.rename(second)
    alone.rename(third)
    assert "says that it is shard 3 of 3" in refusal(first)


def test_a_file_that_is_not_there(tmp_path):
    assert "no such file" in refusal(tmp_path / "model.GGUF")


def test_random_cuts_and_flipped_bytes_are_refused_or_served(write, tmp_path):
    data = (path := write()).read_bytes()
    header = min(tensor.offset for tensor in read_index(open_gguf(path)).tensors.values())
    rng, refused = random.Random(0), 0
    for number in range(400):
        damaged = bytearray(data)
        if is_cut := number % 4 == 0:
            del damaged[rng.randrange(rng.choice([header, len(data)])) :]
        else:
            for at in rng.sample(range(header), rng.choice([1, 1, 3])):
                damaged[at] ^= rng.choice([1, 2, 16, 128, 255])
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged)
        try:
            folder = open_gguf(path)
        except StartupError as error:
            assert "\n" not in str(error) and len(str(error)) < 1000
            refused += 1
            continue
        assert not is_cut
        resolve(Settings(model=str(path), device="cpu"))
        weights = Weights(arch := read_architecture(folder), folder)
        for spec in arch.parts(Matrix):
            next(weights.dense(spec))
        for spec in arch.parts(Vector):
            weights.vector(spec)
    assert 250 < refused < 400
