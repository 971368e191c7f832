"""In float32, adapters give what PEFT gives, whatever shares their batch."""

import asyncio
import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from deployments.config import Settings, StartupError
from deployments.engines.scheduling.speculation.speculator import Speculator
from deployments.engines.scheduling.step import Step
from deployments.engines.torch_engine import start
from deployments.engines.torch_engine.runner import ModelRunner
from deployments.models.lora import find_targets
from deployments.models.peft_format import Module, Stored
from deployments.models.registry import read_architecture
from deployments.protocol import EngineError
from deployments.startup.adapters import WEIGHTS, read_adapter
from tests.deployments.engines.torch_engine.adapted import ATTENTION, build_two, load, mixed_errors
from tests.deployments.engines.torch_engine.spans import make_span, random_prompts
from tests.engines import answer
from tests.resources import DEVICES
from tests.tiny_adapters import build_adapter, load_adapted
from tests.tiny_families import CONFIGS, build_family
from tests.tiny_gguf import open_gguf, write_gguf
from tests.tiny_models import build_tiny_model, load_reference

TOLERANCE = 2e-4


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return build_tiny_model(tmp_path_factory.mktemp("tiny"), attention_bias=True)


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny):
    return build_two(tmp_path_factory.mktemp("adapters"), tiny)


@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_batch_gives_the_logits_of_peft(tiny, two, device):
    assert mixed_errors(ModelRunner(tiny, device, "float32"), two, tiny).max() < TOLERANCE


@pytest.mark.parametrize("name", CONFIGS)
def test_every_family_does(tmp_path, name):
    model = build_family(tmp_path / "model", name)
    # Here PEFT takes all-linear to include the experts.
    two = build_two(tmp_path, model, **{"target_modules": ATTENTION} if name == "qwen3-moe" else {})
    assert mixed_errors(ModelRunner(model, "cpu", "float32"), two, model).max() < 5 * TOLERANCE


def test_a_gguf_file_takes_the_adapters_of_its_safetensors(tmp_path):
    model = build_tiny_model(tmp_path / "model")
    runner = ModelRunner(open_gguf(write_gguf(tmp_path / "a.gguf", model)), "cpu", "float32")
    assert mixed_errors(runner, build_two(tmp_path, model), model).max() < TOLERANCE


def test_heads_that_a_gguf_file_has_reordered_are_refused(tmp_path):
    arch = read_architecture(build_family(tmp_path, "qwen3.5", linear_cycles_keys=True))
    a, b = Stored("F32", (2, 128), 0, 0), Stored("F32", (64, 2), 0, 0)
    with pytest.raises(ValueError, match="GGUF files reorder the heads"):
        find_targets(arch, [Module("model.layers.0.linear_attn.out_proj", 1, a, b)])


@torch.no_grad()
def test_an_adapter_of_a_model_that_also_sees_serves_its_text(tmp_path):
    model = build_family(tmp_path / "model", "gemma3", multimodal=True)
    whole = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(0)
    adapted = get_peft_model(whole, LoraConfig(target_modules=ATTENTION, init_lora_weights=False))
    adapted.eval().save_pretrained(tmp_path / "a")
    assert any("vision" in name for name in load_file(tmp_path / "a" / WEIGHTS))
    runner, [prompt] = ModelRunner(model, "cpu", "float32"), random_prompts(12)
    [adapter] = load(runner, {"lora_adapters": {"a": str(tmp_path / "a")}}, model, "a")
    runner.allocate(1, 16, [1])
    span = make_span(prompt, [0])
    span.request, span.window_blocks = replace(span.request, adapter=adapter), [0]
    expected = adapted(input_ids=torch.tensor([prompt])).logits[0, -1:]
    torch.testing.assert_close(runner.logits(Step([span])), expected, atol=TOLERANCE, rtol=0)


def test_tensors_of_16_bits_are_read(tmp_path, tiny, two):
    for name, dtype in ("a", torch.bfloat16), ("b", torch.float16):
        file = shutil.copytree(two["lora_adapters"][name], tmp_path / name) / WEIGHTS
        save_file({key: each.to(dtype) for key, each in load_file(file).items()}, file)
    narrow = {"lora_adapters": {name: str(tmp_path / name) for name in "ab"}}
    assert mixed_errors(ModelRunner(tiny, "cpu", "float32"), narrow, tiny).max() < TOLERANCE


@pytest.mark.parametrize(
    ("module", "rank", "message"),
    [
        ("self_attn.qkv_proj", 4, r"no model\.layers\.0\.self_attn\.qkv_proj that"),
        ("self_attn.k_proj", 4, r"shape \(64, 64\), and not \(32, 64\)"),
        ("self_attn.q_proj", 1025, "above 1024"),
    ],
)
def test_an_adapter_that_does_not_fit_stops_the_start(tmp_path, tiny, module, rank, message):
    (tmp_path / "adapter_config.json").write_text(f'{{"peft_type": "LORA", "r": {rank}}}')
    name = f"base_model.model.model.layers.0.{module}.lora_{{}}.weight".format
    save_file(
        {name("A"): torch.ones(rank, 64), name("B"): torch.ones(64, rank)}, tmp_path / WEIGHTS
    )
    with pytest.raises(StartupError, match=f"adapter 'a': .*{message}"):
        start.check(Settings(lora_adapters={"a": str(tmp_path)}), tiny)


@pytest.fixture
def serve(engines, tiny, monkeypatch):
    monkeypatch.setattr(Speculator, "_min_chance", lambda *_: 0.01)  # At any machine's speed.
    monkeypatch.setattr(start.Grammars, "warm_up", lambda _: None)  # There is no tokenizer.

    def serve(**settings):
        sizes = {"threads": 1, "kv_cache_tokens": 1024, "max_batch_tokens": 32}
        settings = Settings(engine="torch", dtype="float32", **sizes | settings)
        adapters = [read_adapter(settings, name, tiny) for name in settings.lora_adapters]
        return engines.configure(settings, tiny), adapters

    return serve


def ask(engine, prompt, count, adapter):
    return answer(engine, prompt, count, adapter=adapter, salt=adapter.digest if adapter else "")


def greedy(model, prompt, count):
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("max_loras", [1, 2])
async def test_the_engine_answers_as_peft_does(serve, tiny, two, max_loras, monkeypatch):
    engine, (a, b) = serve(max_loras=max_loras, **two)
    models = {each: load_adapted(tiny, two["lora_adapters"][each.name]) for each in (a, b)}
    models[None], [prompt], steps = load_reference(tiny), random_prompts(50), []
    expected = {adapter: greedy(model, prompt, 24) for adapter, model in models.items()}
    assert len(set(map(tuple, expected.values()))) == 3
    run = ModelRunner.run
    monkeypatch.setattr(ModelRunner, "run", lambda self, s: steps.append(s.spans) or run(self, s))
    order = [b, None, a, b, None, a]
    for _ in range(2):  # The second time, the prompt is cached and the answer is drafted.
        answers = await asyncio.gather(*(ask(engine, prompt, 24, each) for each in order))
        assert [tokens for tokens, _ in answers] == [expected[each] for each in order]
    assert [cached for _, cached in answers] == [48] * 6
    assert any(span.drafts and span.request.adapter for spans in steps for span in spans)
    assert max(len({s.request.adapter for s in spans} - {None}) for spans in steps) <= max_loras
    load = engine.load()
    assert len(load.adapters & {a.digest, b.digest}) == max_loras and load.num_waiting == 0


async def test_a_request_that_waits_for_its_adapter_counts_as_waiting(serve, two, monkeypatch):
    engine, (a, b) = serve(max_loras=1, **two)
    async with engine._adapters.use(a):
        asking = asyncio.create_task(ask(engine, [5], 1, b))
        await ask(engine, [5], 1, None)
        assert engine.load().num_waiting == engine.num_waiting == 1
        assert engine.load().adapters == {a.digest}
        engine.close()
        with pytest.raises(EngineError, match="has stopped"):
            await asking


async def test_only_the_content_that_was_asked_for_is_loaded(serve, tmp_path, tiny):
    folder = build_adapter(tmp_path, tiny)
    engine, [old] = serve(lora_adapters={"a": str(folder)})
    build_adapter(folder, tiny, seed=1)
    new = read_adapter(Settings(lora_adapters={"a": str(folder)}), "a", tiny)
    with pytest.raises(EngineError, match="adapter 'a': its files have changed"):
        await ask(engine, [5, 6], 8, old)
    with pytest.raises(EngineError, match="adapter 'z': lora_adapters does not name it"):
        await ask(engine, [5, 6], 8, replace(new, name="z"))
    tokens, _ = await ask(engine, [5, 6], 8, new)
    assert tokens == greedy(load_adapted(tiny, folder), [5, 6], 8)
    assert engine.load().adapters == {new.digest}
