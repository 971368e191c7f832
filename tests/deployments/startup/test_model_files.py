"""Which files are fetched from a hub, and which indexes are refused."""

import json
import shutil

import pytest
from huggingface_hub.utils import filter_repo_objects

from benchmarks.engine import find_model
from deployments.config import Settings, StartupError
from deployments.engines.fingerprint import identify
from deployments.engines.torch_engine.model.weights import Weights
from deployments.models.registry import read_architecture
from deployments.startup import model_files
from deployments.startup.model_files import fetch_model
from deployments.startup.weight_files import INDEX
from tests.tiny_models import build_tiny_model

COMMIT = "c0" * 20
LAYERS = ["layers-0.safetensors", "layers-1.safetensors"]
COPIES = ["consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors"]


class Hub:
    """One repository, whose files are chosen by the hub client's own filter."""

    def __init__(self, root):
        self.repository, self.snapshot = root / "repository", root / COMMIT
        (self.repository / "original").mkdir(parents=True)
        self.snapshot.mkdir()
        self.revisions = []

    def publish(self, files, indexed=None):
        for name in ["config.json", *files]:
            (self.repository / name).write_text(json.dumps({"name": name}))
        if indexed is not None:
            weight_map = {f"tensor{number}": name for number, name in enumerate(indexed)}
            (self.repository / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    def download(self, name, revision, allow_patterns, ignore_patterns):
        self.revisions.append(revision)
        files = [path for path in self.repository.rglob("*") if path.is_file()]
        names = [str(path.relative_to(self.repository)) for path in files]
        for file in filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            shutil.copy(self.repository / file, self.snapshot / file)
        return str(self.snapshot)

    @property
    def fetched(self):
        return sorted({path.name for path in self.snapshot.iterdir()} - {"config.json", INDEX})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(model_files, "snapshot_download", hub.download)
    return hub


def fetch(weights=True, **settings):
    return fetch_model(Settings(**{"model": "org/model"} | settings), weights=weights)


@pytest.mark.parametrize("find", [fetch, lambda: find_model("org/model")])
def test_the_shards_that_the_index_names_are_fetched_and_no_copy_of_them(hub, find):
    hub.publish(LAYERS + COPIES, LAYERS)
    assert find() == hub.snapshot
    assert hub.fetched == LAYERS


def test_the_shards_come_from_the_commit_of_their_index(hub):
    hub.publish(LAYERS, LAYERS)
    fetch(revision="main")
    assert hub.revisions == ["main", COMMIT]


def test_an_ingress_fetches_no_shard(hub):
    hub.publish(LAYERS, LAYERS)
    fetch(weights=False)
    assert hub.fetched == []


def test_a_name_in_the_index_is_not_a_pattern(hub):
    hub.publish(["[c]*.safetensors", *COPIES], ["[c]*.safetensors"])
    fetch()
    assert hub.fetched == ["[c]*.safetensors"]


@pytest.mark.parametrize("indexed", [None, [], LAYERS, ["gone.safetensors"]])
def test_a_single_file_wins_over_an_index_that_does_not_name_it(hub, indexed):
    hub.publish(["model.safetensors", *LAYERS, *COPIES], indexed)
    fetch()
    assert hub.fetched == ["model.safetensors"]


def test_what_the_index_names_beside_a_single_file_is_fetched(hub):
    hub.publish(names := ["model.safetensors", "mtp.safetensors"], names)
    fetch()
    assert hub.fetched == names


def test_a_fresh_download_has_every_file_that_stored_chunks_fingerprints_cover(hub):
    hub.publish(names := ["model-1.safetensors", "model_extra.safetensors"], names[:1])
    assert identify(fetch()) == identify(hub.repository)


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("../layers-1.safetensors", "not directly in the model's folder"),
        ("/layers-1.safetensors", "not directly in the model's folder"),
        ("..\\layers-1.safetensors", "not directly in the model's folder"),
        ("original/model.safetensors", "not directly in the model's folder"),
        ("pytorch_model.bin", "not a safetensors file"),
        (7, "not a safetensors file"),
        ("layers-2.safetensors", "layers-2.safetensors, which .* names, is missing"),
    ],
)
def test_a_bad_index_is_refused(hub, is_local, name, problem):
    hub.publish(LAYERS + COPIES[1:], [LAYERS[0], name])
    with pytest.raises(StartupError, match=problem):
        fetch(model=str(hub.repository) if is_local else "org/model", engine="vllm")
    assert set(hub.fetched) <= {LAYERS[0]}


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": ["a.safetensors"]}'])
def test_a_broken_index_is_named(hub, text):
    hub.publish(LAYERS)
    (hub.repository / INDEX).write_text(text)
    with pytest.raises(StartupError, match=INDEX):
        fetch()


@pytest.mark.parametrize(("files", "arguments"), [(COPIES, {}), ([], {"load_format": "pt"})])
def test_a_folder_needs_no_shards_if_vllm_loads_another_format(hub, files, arguments):
    hub.publish(files, LAYERS)
    assert fetch(model=str(hub.repository), engine="vllm", engine_args=arguments) == hub.repository


def test_shards_of_any_name_are_loaded_and_fingerprinted(hub):
    folder = build_tiny_model(hub.repository, max_shard_size="60KB")
    for shard in folder.glob("model-*"):
        shard.rename(folder / shard.name.replace("model-", "layers-"))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace('"model-', '"layers-'))
    Weights(read_architecture(folder := fetch()), folder)
    before = identify(hub.snapshot)
    max(hub.snapshot.glob("layers-*")).write_text("other weights")
    assert identify(hub.snapshot) != before


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_tokenizers_code_and_its_vocabulary_are_fetched_only_if_trusted(hub, is_trusted):
    hub.publish(names := ["qwen.tiktoken", "tiktoken.model", "tokenization.py"])
    fetch(weights=False, engine="vllm", engine_args={"trust_remote_code": is_trusted})
    assert hub.fetched == names * is_trusted
