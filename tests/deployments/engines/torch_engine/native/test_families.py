"""Experts, the delta rule and the other families' parts, in each build of the kernels."""

import pytest
import torch

from tests.deployments.engines.torch_engine.model.test_llama import assert_matches_transformers
from tests.deployments.engines.torch_engine.native.conftest import (
    GENERIC,
    HOSTED,
    RUNNABLE,
    built_for,
)
from tests.deployments.engines.torch_engine.spans import ragged_logits, random_prompts
from tests.deployments.models.test_families import with_mxfp4
from tests.tiny_families import CONFIGS, build_family

SHORT = {"lengths": (70, 1, 33), "chunks": (1, 1, 1, 2, 2, 7, 21)}  # for the slow builds
# Rounding can tip a token's choice of experts, which moves its logits far.
SHARES = {name: 0.9 if "moe" in name or name == "gpt-oss" else 1 for name in CONFIGS}


@built_for(RUNNABLE[:1] + RUNNABLE[1:][-1:])
@pytest.mark.parametrize("name", CONFIGS)
def test_ragged_batches_give_the_logits_of_transformers(tmp_path, native_runner, name):
    runner = native_runner(build_family(tmp_path, name))
    assert_matches_transformers(tmp_path, runner, 0.08, SHARES[name])


@built_for([GENERIC, *HOSTED])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small", "gemma4-moe", "gpt-oss"])
def test_the_other_builds_do_too(tmp_path, native_runner, name):
    # A recurrent state would carry one tipped choice through all of so short a prompt.
    changes = {"num_experts_per_tok": 5} if name == "qwen3.5-moe" else {}
    runner = native_runner(build_family(tmp_path, name, **changes))
    assert_matches_transformers(tmp_path, runner, 0.08, SHARES[name], **SHORT)


def test_the_widest_heads_and_the_real_size_of_a_memory(tmp_path, native_runner):
    sizes = {"head_dim": 512, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    runner = native_runner(build_family(tmp_path, "qwen3.5", **sizes))
    assert_matches_transformers(tmp_path, runner, 0.08, **SHORT)


def test_mxfp4_experts_stay_quantised(tmp_path, native_runner, caplog):
    runner = native_runner(with_mxfp4(tmp_path))
    assert_matches_transformers(tmp_path, runner, 0.3, 0.8, **SHORT)
    assert "dequantised" not in caplog.text and "No kernel" not in caplog.text


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
def test_threads_change_no_bit(tmp_path, native_runner, name):
    runner, results = native_runner(build_family(tmp_path, name), quantization="q8_0"), []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        results.append(
            torch.stack([row for *_, row in ragged_logits(runner, random_prompts(90, 40))])
        )
    assert torch.equal(*results)
