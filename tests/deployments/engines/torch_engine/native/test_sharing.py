import multiprocessing
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from deployments.engines.torch_engine.native import weights
from deployments.engines.torch_engine.native.sharing import SharedMemory
from tests.deployments.engines.torch_engine.native.test_forward import decode
from tests.tiny_models import build_tiny_model

MFD_NOEXEC_SEAL = 8  # vm.memfd_noexec adds it to every call.

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


@pytest.fixture
def key():
    return uuid.uuid4().hex


def holding(data):
    return lambda file: file.write(data)


def content(memory):
    return memory.read(0, memory.size)


def hold(key, pipe):
    memory = SharedMemory(key, holding(b"first"))
    pipe.send(content(memory))
    pipe.recv()


def test_memory_outlives_the_process_that_filled_it_but_not_its_last_user(key):
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=hold, args=(key, theirs))
    process.start()
    try:
        assert ours.poll(120) and ours.recv() == b"first"
        second = SharedMemory(key, holding(b"second"))
    finally:
        process.kill()
        process.join()
    third = SharedMemory(key, holding(b"third"))
    assert content(second) == content(third) == b"first"
    assert content(SharedMemory(key[:-1], holding(b"other"))) == b"other"
    del second, third
    assert key not in Path("/proc/self/maps").read_text()
    assert content(SharedMemory(key, holding(b"anew"))) == b"anew"


def test_those_that_start_together_fill_it_once(key):
    with ThreadPoolExecutor(4) as pool:
        memories = list(
            pool.map(lambda i: SharedMemory(key, holding(bytes([i]) * 10**7)), range(4))
        )
    assert len({content(memory) for memory in memories}) == 1


def test_one_that_is_overtaken_as_it_starts_joins_the_other(key, monkeypatch):
    create, others = os.memfd_create, []

    def create_late(*arguments):
        monkeypatch.setattr(os, "memfd_create", create)
        others.append(SharedMemory(key, holding(b"first")))
        return create(*arguments)

    monkeypatch.setattr(os, "memfd_create", create_late)
    assert content(SharedMemory(key, holding(b"second"))) == b"first"


def test_one_that_waits_takes_over_from_one_that_fails(key):
    waiting = []

    def fail(file):
        file.write(b"half of something")
        waiting.append(pool.submit(SharedMemory, key, holding(b"whole")))
        with pytest.raises(TimeoutError):
            waiting[0].result(timeout=0.3)
        raise ValueError("a bad weight")

    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="a bad weight"):
        SharedMemory(key, fail)
    assert content(waiting[0].result()) == b"whole"


def test_a_file_that_the_system_seals_against_execution_is_not_taken_for_whole(key, monkeypatch):
    create = os.memfd_create
    try:
        os.close(create("probe", MFD_NOEXEC_SEAL))
    except OSError:
        pytest.skip("needs Linux 6.3")
    monkeypatch.setattr(os, "memfd_create", lambda name, f: create(name, f | MFD_NOEXEC_SEAL))
    assert content(SharedMemory(key, holding(b"weights"))) == b"weights"


@pytest.mark.parametrize("missing", ["os.memfd_create", "fcntl.F_GET_SEALS", "fcntl.flock"])
def test_without_linux_each_has_its_own(key, monkeypatch, missing):
    monkeypatch.delattr(missing)
    memories = [SharedMemory(key, holding(data)) for data in (b"one", b"two")]
    assert list(map(content, memories)) == [b"one", b"two"]


def test_a_model_is_packed_again_only_if_its_files_settings_or_code_differ(
    tmp_path, native_runner, library, monkeypatch
):
    packed, pack = [], weights._pack
    monkeypatch.setattr(weights, "_pack", lambda *args: packed.append(pack(*args)))
    build_tiny_model(tmp_path)
    runners = [native_runner(tmp_path, quantization="q4_0") for _ in range(2)]
    assert len(packed) == 1
    assert torch.equal(decode(runners[0], 1), decode(runners[1], 1))
    runners += [native_runner(tmp_path, "float16"), native_runner(tmp_path, "bfloat16")]
    runners.append(native_runner(build_tiny_model(tmp_path, seed=1), quantization="q4_0"))
    assert len(packed) == 4
    (tmp_path / "newer.py").touch()
    monkeypatch.setattr(weights, "_READERS", [*weights._READERS, tmp_path])
    native_runner(tmp_path, quantization="q4_0")
    assert len(packed) == 5
