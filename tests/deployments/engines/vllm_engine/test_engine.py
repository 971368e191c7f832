"""What only a vLLM replica can get wrong."""

import asyncio

import psutil
import pytest

from deployments.config import Settings
from deployments.protocol import EngineError
from tests.engines import Engines, answer
from tests.tiny_models import build_tiny_model

pytestmark = pytest.mark.vllm


async def test_a_sliding_window_turns_the_tiers_off_and_a_dead_engine_is_noticed(tmp_path, caplog):
    model = build_tiny_model(tmp_path, "mistral", sliding_window=256)
    options = {
        "kv_cache_tokens": 512,
        "chunk_size": 16,
        "engine_args": {"skip_tokenizer_init": True},
    }
    engines = Engines()
    replica = engines.replica(Settings(engine="vllm", dtype="float32", threads=1, **options), model)
    engine = replica.engine
    try:
        assert "tiers are off" in caplog.text
        assert [(await answer(engine, [5] * 40, 2))[1] for _ in range(2)] == [0, 32]
        assert len(replica.store.ram) == 0
        await engine.check_health()
        [core] = [child for child in psutil.Process().children() if "EngineCore" in child.name()]
        core.kill()
        with pytest.raises(EngineError):
            await asyncio.wait_for(answer(engine, [5], 2), 60)
        with pytest.raises(EngineError, match="died"):
            await engine.check_health()
    finally:
        engines.close()
