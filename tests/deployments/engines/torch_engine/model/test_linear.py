from functools import cache
from types import SimpleNamespace

import pytest
import torch

from deployments.engines.torch_engine.model import linear

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", ["auto", *linear.DTYPES])
def test_products_work_without_the_private_kernels(monkeypatch, dtype):
    monkeypatch.setattr(linear, "_works", cache(linear._works.__wrapped__))
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    monkeypatch.setattr(torch.ops, "quantized", SimpleNamespace())
    kernel = linear.choose_kernel(CPU, dtype)
    assert kernel.dtype == dtype.replace("auto", "float32")
    product = kernel.linear(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([10.0, 20.0]))
    assert product(torch.ones(1, 2, dtype=kernel.activations)).tolist() == [[13, 27]]


def test_a_weight_beyond_float16_is_not_clipped():
    kernel = linear.choose_kernel(CPU, "auto")
    product = kernel.linear(torch.tensor([[2.0**20]]))
    assert product(torch.ones(1, 1, dtype=kernel.activations)).item() == 2**20
