from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(
    ("kinds", "parallel", "problem"),
    [
        (["full"], {"tensor_parallel_size": 4}, None),
        (["full", "sliding"], {}, "SlidingWindowSpec"),
        (["sliding"], {}, "SlidingWindowSpec"),
        (["full"], {"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
    ],
)
def test_a_cache_that_cannot_be_stored_is_named(kinds, parallel, problem):
    from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec

    from deployments.engines.vllm_engine.connector.hooks import find_problem

    shape = {"block_size": 16, "num_kv_heads": 2, "head_size": 8, "dtype": torch.float32}
    specs = {
        "full": FullAttentionSpec(**shape),
        "sliding": SlidingWindowSpec(**shape, sliding_window=8),
    }
    config = SimpleNamespace(parallel_config=SimpleNamespace(**parallel), cache_config=None)
    found = find_problem(config, [SimpleNamespace(kv_cache_spec=specs[kind]) for kind in kinds], 16)
    assert problem in found if problem else found is None
