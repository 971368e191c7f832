"""LoRA adapters on vLLM, against PEFT. One start of vLLM serves all but the thorough test."""

import asyncio
import shutil
import string
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from deployments.config import Settings, StartupError
from deployments.engines.vllm_engine import start as vllm_start
from deployments.engines.vllm_engine.arguments import vllm_arguments
from deployments.protocol import Adapter, EngineError
from deployments.startup.adapters import CONFIG, WEIGHTS, digest_of, read_adapter
from tests.deployments.engines.vllm_engine.tiny import greedy, run, start, text
from tests.engines import HASHER
from tests.tiny_adapters import build_adapter, load_adapted
from tests.tiny_hybrids import build_hybrid
from tests.tiny_models import build_tiny_model, load_reference
from tests.toy import make_request

pytestmark = pytest.mark.vllm
UNEVEN = {
    "use_rslora": True,
    "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
    "rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\.up_proj": 2},
    "alpha_pattern": {"q_proj": 3},
}


class Shelf:
    """A model and its adapters' folders, read as the ingress reads them."""

    def __init__(self, folder, model, *names):
        self.model, self.references = model, {None: load_reference(model)}
        self.folders = {name: str(folder / name) for name in names}

    def train(self, name, **config):
        folder = build_adapter(Path(self.folders[name]), self.model, **config)
        adapter = read_adapter(Settings(lora_adapters=self.folders), name, self.model)
        self.references[adapter] = load_adapted(self.model, folder)
        return adapter

    @torch.inference_mode()
    def assert_as_peft(self, adapter, prompt, tokens, logprobs=None):
        """`logprobs` are those of the last tokens."""
        whole = torch.tensor([*prompt, *tokens])
        rows = self.references[adapter](whole[None, :-1]).logits[0].log_softmax(-1)
        assert tokens == rows[-len(tokens) :].argmax(-1).tolist()
        if logprobs:
            expected = rows.gather(1, whole[1:, None])[-len(logprobs) :, 0]
            assert logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def under(adapter):
    """A request's fields. vLLM's HTTP server would refuse such a salt."""
    salt = (string.punctuation + " ") * 58 + adapter.digest if adapter else ""
    return {"adapter": adapter, "salt": salt}


async def ask(replica, shelf, adapter, prompt, count=8):
    """Check the answer, and return where the prompt was found."""
    tokens, found = await run(replica, prompt, count, **under(adapter))
    shelf.assert_as_peft(adapter, prompt, tokens)
    return found


async def mix_in_one_batch(replica, shelf, adapters, **fields):
    engine, running = replica.engine, []

    async def send(number, adapter):
        prompt = text(f"mixed {fields} {number}", 20 + 9 * number)
        request = make_request(HASHER, prompt, 24, logprobs=0, **under(adapter), **fields)
        deltas = []
        async for delta in engine.generate(request):
            deltas.append(delta)
            running.append(engine.load().num_running)
        rows = [*(deltas[0].prefill.prompt_logprobs or ())]
        rows += [row for delta in deltas for row in delta.logprobs]
        tokens = [token for delta in deltas for token in delta.tokens]
        shelf.assert_as_peft(adapter, prompt, tokens, [row.value for row in rows])

    await engine._llm.pause_generation(mode="keep", clear_cache=False)
    answers = asyncio.gather(*(send(*each) for each in enumerate(adapters)))
    while engine._llm.output_processor.get_num_unfinished_requests() < len(adapters):
        assert not answers.done(), answers.result()
        await asyncio.sleep(0.01)
    await engine._llm.resume_generation()
    await answers
    assert max(running) == len(adapters)


async def refuse_what_only_the_workers_can_tell(replica, shelf):
    """The ingress knows the names and shapes of only some models' matrices."""
    good, folder = shelf.train("b", seed=9), Path(shelf.folders["b"])
    weights = load_file(folder / WEIGHTS)
    stray = {name.replace("layers.1.", "blocks.1."): each for name, each in weights.items()}
    wide = {n: each.repeat(1, 3) if "lora_A" in n else each for n, each in weights.items()}
    for changed, error in [(stray, r"ignore .*blocks\.1"), (wide, "size")]:
        save_file({n: each.clone() for n, each in changed.items()}, folder / WEIGHTS)
        with (folder / WEIGHTS).open("rb") as file:
            adapter = replace(good, digest=digest_of((folder / CONFIG).read_text(), file))
        with pytest.raises(EngineError, match=f"cannot serve adapter 'b': .*{error}"):
            await run(replica, [5], **under(adapter))


async def test_adapters_equal_peft_keep_their_kv_apart_and_fail_alone(engines, tmp_path):
    shelf = Shelf(tmp_path, build_tiny_model(tmp_path / "model"), "a", "b")
    a, b = shelf.train("a", seed=1), shelf.train("b", seed=2, **UNEVEN)
    disk = {"ram_cache": 0, "disk_cache": "8MiB", "disk_cache_dir": str(tmp_path / "disk")}
    sizes = {"max_lora_rank": 8, "max_loras": 2}
    replica = start(engines, shelf.model, sizes, lora_adapters=shelf.folders, **disk)
    engine = replica.engine

    # The base model's chunks are those of a server without adapters.
    plain = Settings(engine="vllm", dtype="float32", engine_args={"skip_tokenizer_init": True})
    spec, _ = vllm_start._choose_chunks(plain, shelf.model, engine._vllm.shape)
    assert spec == replica.store.spec

    assert engine.load().adapters == set()
    await mix_in_one_batch(replica, shelf, [a, None, b, a])
    await mix_in_one_batch(replica, shelf, [b, a, None], prompt_logprobs=True)
    assert engine.load().adapters == {a.digest, b.digest}

    prompt = text(1, 100)
    for expected in ({}, {"device": 96}):
        for adapter in (None, a, b):
            assert await ask(replica, shelf, adapter, prompt) == expected
    replica.store.disk.flush()
    await engine.clear()
    retrained = shelf.train("a", seed=3)
    assert await ask(replica, shelf, retrained, prompt) == {}
    assert engine.load().adapters == {b.digest, retrained.digest}
    assert len(await engine._llm.list_loras()) == 2
    # vLLM has evicted the old weights, and the folder no longer has them.
    for adapter in (a, b, None):
        assert await ask(replica, shelf, adapter, prompt) == {"disk": 96}

    # The scheduler hashes an answer's blocks itself, from the salt.
    prompt = text(2, 20)
    tokens, _ = await run(replica, prompt, 30, **under(b))
    assert set(HASHER.hash(prompt + tokens, under(b)["salt"])) <= engine._mirror.held
    rest, _ = await run(replica, prompt, 30, output=tuple(tokens[:10]), **under(b))
    assert rest == tokens[10:]

    # A version stays while it has a request. Of the others, a name keeps two.
    copies, prompt = engine._vllm.adapters._copies, text(3, 20)
    unread = engine.generate(make_request(HASHER, prompt, 8, **under(a)))
    await anext(unread)
    newer = []
    for seed in (4, 5, 6):
        newer.append(shelf.train("a", seed=seed))
        await ask(replica, shelf, newer[-1], prompt)
    assert {copy.name for copy in copies.iterdir()} == {v.digest for v in (a, b, *newer[1:])}
    await unread.aclose()

    with pytest.raises(EngineError, match="'a' has changed"):
        await run(replica, prompt, **under(retrained))
    with pytest.raises(EngineError, match="no adapter named 'c'"):
        await run(replica, prompt, **under(Adapter("c", b.digest, 1)))
    with pytest.raises(EngineError, match="'a': its rank is 9, and there is room for 8"):
        await run(replica, prompt, **under(shelf.train("a", r=9)))
    await refuse_what_only_the_workers_can_tell(replica, shelf)
    shutil.rmtree(shelf.folders["a"])
    with pytest.raises(EngineError, match="'a' could not be copied"):
        await run(replica, prompt, **under(retrained))
    assert len(list(copies.iterdir())) == 4
    await mix_in_one_batch(replica, shelf, [newer[-1], None, b], priority=1)
    await engine.check_health()


@pytest.mark.thorough
async def test_two_ranks_share_an_adapter_and_outlive_a_bad_one(engines, tmp_path):
    shelf = Shelf(tmp_path, build_hybrid(tmp_path / "model", "qwen3.5"), "a", "b")
    a, prompt = shelf.train("a", seed=1), text(1, 100)
    replica = start(engines, shelf.model, {"tensor_parallel_size": 2}, lora_adapters=shelf.folders)
    await refuse_what_only_the_workers_can_tell(replica, shelf)
    assert await ask(replica, shelf, a, prompt) == {}
    assert await run(replica, prompt) == (greedy(shelf.model, prompt), {})
    await replica.engine.clear()
    assert await ask(replica, shelf, a, prompt) == {"ram": 96}


def test_lora_is_on_only_with_adapters_and_has_room_for_the_largest(tmp_path):
    shelf = Shelf(tmp_path, build_tiny_model(tmp_path / "model"), "a", "b", "gone")

    def sizes(**settings):
        arguments = vllm_arguments(Settings(**settings), shelf.model)
        return {name: value for name, value in arguments.items() if "lora" in name}

    assert sizes() == {}
    shelf.train("a")
    expected = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 16}
    assert sizes(lora_adapters=shelf.folders, max_loras=3) == expected
    shelf.train("b", rank_pattern={"v_proj": 17})
    assert sizes(lora_adapters=shelf.folders)["max_lora_rank"] == 32
    theirs = {"max_loras": 2, "max_lora_rank": 64}
    assert sizes(lora_adapters=shelf.folders, engine_args=theirs) == expected | theirs


@pytest.mark.parametrize(
    ("config", "settings", "error"),
    [
        ({"r": 9}, {"engine_args": {"max_lora_rank": 8}}, "'a'.*its rank is 9"),
        ({"target_modules": ["q_proj", "lm_head"]}, {}, "'a'.*lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "'a'.*embed_tokens"),
        ({"use_dora": True}, {}, "(?i)'a'.*dora"),
        ({}, {"engine_args": {"enable_lora": False}}, "cannot set enable_lora"),
        ({}, {"engine_args": {"worker_extension_cls": "a.B"}}, "cannot set worker_extension_cls"),
        ({}, {"device": "cuda", "dtype": "float32"}, "need dtype=bfloat16"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_what_vllm_would_get_wrong_stops_the_start(tmp_path, config, settings, error):
    model = build_tiny_model(tmp_path / "model")
    adapters = {"a": str(build_adapter(tmp_path / "a", model, **config))}
    with pytest.raises(StartupError, match=error):
        vllm_start.check(Settings(engine="vllm", lora_adapters=adapters, **settings), model)
