"""Which GGUF file `model` means, and the folder that is made for it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects

from deployments.config import Settings, StartupError
from deployments.engines.fingerprint import identify
from deployments.models.config import UnsupportedModelError
from deployments.startup import model_files
from deployments.startup.gguf_model import folder, sources
from deployments.startup.gguf_model.index import read_index
from deployments.startup.gguf_model.names import choose
from deployments.startup.model_files import fetch_model

NAMES = [
    "README.md",
    "Model-3B-BF16.gguf",
    "Model-3B-F16.gguf",
    "Model-3B-IQ4_XS.gguf",
    "Model-3B-Q4_0_4_8.gguf",
    "Model-3B-Q4_K_M.gguf",
    "Model-3B-UD-Q4_K_XL.gguf",
    "Q6_K/Model-3B-00001-of-00002.gguf",
    "Q6_K/Model-3B-00002-of-00002.gguf",
    "imatrix_data.gguf",
    "mmproj-Model-3B-F16.gguf",
    "model-3b.f16.q5_0.GGUF",
    "model-3b.q8_0-00001-of-00002.gguf",
    "model-3b.q8_0-00002-of-00002.gguf",
    "model-3b.q8_0.gguf",
]
TAGS = "BF16, F16, IQ4_XS, Q4_0_4_8, Q4_K_M, Q5_0, Q6_K, Q8_0, UD-Q4_K_XL"


def fetch(model, **settings):
    return fetch_model(Settings(model=str(model), **settings), weights=True)


def files(model, **settings):
    return [file.name for file in read_index(fetch(model, **settings)).files]


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("q4_k_m", "Model-3B-Q4_K_M.gguf"),
        ("F16", "Model-3B-F16.gguf"),
        ("bf16", "Model-3B-BF16.gguf"),
        ("Q5_0", "model-3b.f16.q5_0.GGUF"),
        ("Q6_K", "Q6_K/Model-3B-00001-of-00002.gguf"),
        ("Q8_0", "model-3b.q8_0.gguf"),
        ("UD-Q4_K_XL", "Model-3B-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "Model-3B-UD-Q4_K_XL.gguf"),
        ("Model-3B-IQ4_XS.gguf", "Model-3B-IQ4_XS.gguf"),
        ("Q6_K/Model-3B-00002-of-00002.gguf", "Q6_K/Model-3B-00001-of-00002.gguf"),
    ],
)
def test_a_tag_finds_its_file(tag, name):
    assert choose(NAMES, tag) == name


@pytest.mark.parametrize("tag", ["Q4_K", "Q4_0", "Q4_XS", "Q2_K"])
def test_part_of_a_tag_finds_nothing_and_the_tags_are_listed(tag):
    with pytest.raises(UnsupportedModelError, match=f"the tag {tag}. .*: {TAGS}$"):
        choose(NAMES, tag)


def test_a_tag_that_two_files_have_is_not_guessed_at():
    names = ["base-Q8_0.gguf", "chat-Q8_0.gguf"]
    with pytest.raises(UnsupportedModelError, match=", ".join(names)):
        choose(names, "Q8_0")
    assert choose(names, "chat") == names[1]


def test_a_file_may_be_named_in_any_way(write, tmp_path, monkeypatch):
    path = write("models/Model.GGUF")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(path.parent)
    (path.parent / "config.json").write_text("{}")
    assert len({fetch(name) for name in (path, "~/models/Model.GGUF", "Model.GGUF", ".")}) == 1


def test_any_shard_stands_for_all(write, tmp_path):
    write(split_max_tensors=5, small_first_shard=True)
    shards = sorted(tmp_path.glob("*.gguf"))
    (link := tmp_path / "current").symlink_to(shards[1])
    assert len(shards) == 4
    assert all(read_index(fetch(each)).files == shards for each in [*shards, link])


def test_a_folder_of_several_files_needs_a_tag(write, tmp_path):
    write("a-Q8_0.gguf"), write("a-Q4_K_M.gguf")
    with pytest.raises(StartupError, match=r"several GGUF files.*: Q4_K_M, Q8_0"):
        fetch(tmp_path)
    assert files(f"{tmp_path}:q8_0") == ["a-Q8_0.gguf"]


def test_a_mistyped_path_with_a_tag_is_not_taken_to_the_hub(write, tmp_path, monkeypatch):
    monkeypatch.delattr(sources, "download_gguf")
    with pytest.raises(StartupError, match="there is no folder"):
        fetch(f"{tmp_path}/none:Q4_0")
    with pytest.raises(StartupError, match="is a file, which takes no tag"):
        fetch(f"{write('a-Q8_0.gguf')}:Q8_0")


def test_safetensors_win_over_a_gguf_file_beside_them(write, tiny, tmp_path):
    shutil.copytree(tiny, both := write("both/model.gguf").parent, dirs_exist_ok=True)
    assert fetch(both) == both


def test_the_header_is_read_again_only_for_another_file_or_converter(write, monkeypatch):
    made = [fetch(path := write())]
    with monkeypatch.context() as patch:
        patch.setattr(folder, "Header", None)
        assert fetch(path) == made[0]
    before = path.stat()
    write(metadata={"llama.context_length": 511})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as cp -p does
    assert path.stat().st_size == before.st_size
    with pytest.raises(UnsupportedModelError, match="has changed"):
        read_index(made[0])
    made.append(fetch(path))
    monkeypatch.setattr(folder, "_converter_digest", lambda: "next")
    assert len({*made, fetch(path)}) == 3


def test_starts_at_the_same_time_agree_on_one_folder(write, cache, monkeypatch):
    path, barrier, convert = write(), Barrier(3), folder._convert
    monkeypatch.setattr(folder, "_convert", lambda *given: (convert(*given), barrier.wait(60)))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fetch, [path] * 3)) == list(cache.iterdir()) * 3


def test_a_cache_that_cannot_be_written_is_named(write, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path := write()))
    with pytest.raises(StartupError, match=r"cannot write .* XDG_CACHE_HOME"):
        fetch(path)


def test_the_fingerprint_covers_every_shard_and_no_path(write, tmp_path):
    first = write("a/model.gguf", split_max_tensors=5)
    seen = [identify(fetch(first))]
    assert identify(fetch(write("b/other.gguf", split_max_tensors=5))) == seen[0]
    for shard in sorted(first.parent.iterdir()):
        data = shard.read_bytes()
        shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        seen.append(identify(fetch(first)))
    assert len(set(map(str, seen))) == 4


class Hub:
    """A repository in `remote`, which is downloaded into a cache laid out as the client's is."""

    def __init__(self, root):
        self.remote, self._cache = root / "remote", root / "hub" / "models--org--model"
        self.snapshot = self._cache / "snapshots" / ("c0" * 20)

    def list_files(self, name, revision):
        assert revision in (None, "v2")
        return [str(path.relative_to(self.remote)) for path in self.remote.rglob("*.*")]

    def download(self, name, revision, allow_patterns, **options):
        (self._cache / "refs").mkdir(parents=True, exist_ok=True)
        (self._cache / "refs" / (revision or "main")).write_text(self.snapshot.name)
        names = self.list_files(name, revision)
        for file in filter_repo_objects(names, allow_patterns=allow_patterns):
            (self.snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.remote / file, self.snapshot / file)
        return str(self.snapshot)


@pytest.fixture
def hub(write, tmp_path, monkeypatch):
    write("remote/m-Q4_K_M.gguf"), write("remote/mmproj-Q8_0.gguf")
    write("remote/big/[m]-Q8_0.gguf", split_max_tensors=6)
    hub = Hub(tmp_path)
    monkeypatch.setattr(sources, "list_repo_files", hub.list_files)
    monkeypatch.setattr(sources, "snapshot_download", hub.download)
    monkeypatch.setattr(model_files, "snapshot_download", hub.download)
    return hub


SHARDS = ["[m]-Q8_0-00001-of-00002.gguf", "[m]-Q8_0-00002-of-00002.gguf"]


def test_only_the_tags_files_are_downloaded(hub):
    assert files("org/model:q8_0") == SHARDS
    assert sorted(path.name for path in hub.snapshot.rglob("*.gguf")) == SHARDS
    with pytest.raises(StartupError, match=r"the tag Q4_K\. .*: Q4_K_M, Q8_0$"):
        fetch("org/model:Q4_K")


def test_a_repository_of_gguf_files_needs_no_tag(hub):
    assert files("org/model") == ["m-Q4_K_M.gguf"]
    (hub.remote / "config.json").write_text("{}")
    assert files("org/model-GGUF") == ["m-Q4_K_M.gguf"]
    (hub.remote / "model.safetensors").touch()
    assert fetch("org/model-GGUF") == hub.snapshot


def test_the_real_client_finds_a_download_again_offline(hub, tmp_path, monkeypatch):
    fetch("org/model:Q8_0", revision="v2")
    monkeypatch.undo()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    assert files("org/model:Q8_0", revision="v2") == SHARDS
    with pytest.raises(StartupError, match=r": Q8_0\. Only the cache was searched"):
        fetch("org/model:Q4_K_M", revision="v2")
    with pytest.raises(StartupError, match="the hub did not supply it"):
        fetch("org/model:Q8_0")
