"""What users stored with a release still opens. Every expected value here came from a release.

A chunk is found by its model's fingerprint and its last block's hash. If either changes, no error
is raised anywhere: the user's disk cache is simply empty.
"""

import shutil
from pathlib import Path

import pytest
import torch

from cache.hashing import BlockHasher
from deployments.config import Settings
from deployments.replay.readers import read_trace
from tests.engines import generate
from tests.tiny_gguf import open_gguf

FOLDER = Path(__file__).parent
MODEL = FOLDER / "version_1" / "model"
PROMPT = list(range(3, 43))

FLOAT32 = "c5343f4f361e55800c86119e9f05643311721c3033c6f24a8a797c5d430a3166"
COMPILED_FLOAT16 = "0357a95c6a7070264fa00296cff290e76a9dedbb6de8058b9e5ded15a87657a1"
COMPILED_BFLOAT16 = "e7033d67d5f4ededc78026af27810f396754cb953c44f7c12ac77d152089afab"
PLAIN_FLOAT16 = "94acb416f38fa69aba3b46c47947b65a43e352eb6c15df4a09034c22115a2143"
PLAIN_BFLOAT16 = "845866f760b948b720ed5db51297bb62df71e89667c954f7e45cf1bd222ea9c8"
VLLM = {
    "auto": "595d7efdcd8281e98b1b0cd25c810e5170248bd92f447976ae5fb8522ebf362a",
    "float32": "c320a26a385920034d8604fcc5801c11f5a387c4e264b521a8397043d6594996",
    "bfloat16": "5572dcc035643baad561d7b99b7a432f658c44358a246770d33ff1b6efc90d32",
    "float16": "ea005eb266fe1812454b54afec5e9a236de9d95bc3b6f5cddad2b72ffd2a3bd3",
}
QUANTISED = {
    "gguf": "f20180632746d381ab9c7e057a10bd17a8aad4a38d8f8665c65a55056c80458c",
    "q8_0": "7cb522351d8e3bc078bc555960b8f3d6fe01d37d4d1c70665cbe82a0f4122d0a",
    "q4_0": "98e9499f3c81f805247597b1984a2c3e67e3d8ea364dca7f26ef8e7c3cea06d6",
}
AVX2 = ("avx2", "fma3", "f16c")


def settings(**changes):
    return Settings(**{"device": "cpu", "threads": 1, "kv_cache_tokens": 256} | changes)


@pytest.mark.parametrize(
    ("features", "dtype", "expected"),
    [
        (AVX2, "auto", COMPILED_FLOAT16),
        (AVX2, "float32", FLOAT32),
        (AVX2, "float16", COMPILED_FLOAT16),
        (AVX2, "bfloat16", COMPILED_BFLOAT16),
        ((), "auto", PLAIN_FLOAT16),
        ((), "float32", FLOAT32),
        ((), "float16", PLAIN_FLOAT16),
        ((), "bfloat16", PLAIN_BFLOAT16),
    ],
)
async def test_the_torch_engine_keeps_its_fingerprints(
    engines, monkeypatch, features, dtype, expected
):
    """The CPU's features choose the kernels, and those the dtype of the KV."""
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("the fingerprints are those of x86 kernels")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    replica = engines.replica(settings(engine="torch", dtype=dtype), MODEL)
    assert replica.store.spec.fingerprint.hex() == expected


@pytest.mark.parametrize("kind", QUANTISED)
async def test_quantised_models_keep_their_fingerprints(engines, tmp_path, kind):
    """A GGUF file's fingerprint covers the config that is made from it, so that must not drift."""
    if not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("the fingerprints are those of the compiled kernels")
    if kind == "gguf":
        file = shutil.copy(MODEL.with_suffix(".gguf"), tmp_path)
        replica = engines.replica(settings(), open_gguf(Path(file)))
    else:
        replica = engines.replica(settings(quantization=kind), MODEL)
    assert replica.store.spec.fingerprint.hex() == QUANTISED[kind]


@pytest.mark.vllm
@pytest.mark.parametrize("dtype", VLLM)
async def test_vllm_keeps_its_fingerprints(engines, dtype):
    given = settings(engine="vllm", dtype=dtype, engine_args={"skip_tokenizer_init": True})
    assert engines.replica(given, MODEL).store.spec.fingerprint.hex() == VLLM[dtype]


@pytest.mark.parametrize(
    ("algorithm", "salt", "expected"),
    [
        ("sha256", "", "47e32cc705b9b701d2e1066db56d7f1632b08ab93e304ecadd5832c3322193a8"),
        ("sha256", "équipe", "8cbee85797d8f3b60511bd133c89ce48c4b91f4d869ca25909716c028e885410"),
        ("murmur3", "", "6445fa6247dc032d2fb71a2efed3e2c4"),
        ("murmur3", "équipe", "2f733476b95dafdd63ff0fce0e92f325"),
    ],
)
def test_blocks_keep_their_hashes(algorithm, salt, expected):
    """Both engines and all dtypes use these. The last block's hash covers the one before it."""
    assert BlockHasher(16, algorithm).hash(PROMPT, salt)[-1].hex() == expected


async def test_a_chunk_of_format_version_1_is_still_served(engines, tmp_path):
    shutil.copytree(FOLDER / "version_1" / "cache", tmp_path, dirs_exist_ok=True)
    disk = {"disk_cache": "64MiB", "disk_cache_dir": str(tmp_path)}
    warm = engines.configure(settings(dtype="float32", chunk_size=16, **disk), MODEL)
    cold = engines.configure(settings(dtype="float32", chunk_size=16), MODEL)
    tokens, prefill = await generate(warm, PROMPT[:20], 16)
    assert prefill.found == {"device": 0, "disk": 16}
    assert tokens == (await generate(cold, PROMPT[:20], 16))[0]


def test_a_recording_of_format_version_1_is_still_read_whole():
    trace = read_trace(FOLDER / "recording_1.jsonl")
    first, second, third = trace.requests
    assert trace.block_size == 16
    assert [request.time_s for request in trace.requests] == pytest.approx([0, 0.493, 0.86])
    assert [(r.num_tokens, r.num_output) for r in trace.requests] == [(40, 12), (70, 12), (20, 12)]
    lengths = [(len(r.hashes), len(r.answer_hashes)) for r in trace.requests]
    assert lengths == [(2, 1), (4, 1), (1, 0)]
    assert list(first.hashes) == list(second.hashes[:2]) and third.hashes[0] == first.hashes[0]
