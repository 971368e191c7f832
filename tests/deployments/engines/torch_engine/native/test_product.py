import pytest
import torch
import torch.nn.functional as F

from deployments.engines.torch_engine.native.matrix import Packer

ASSIGN, ADD, GATE = range(3)
DTYPES = [torch.float16, torch.bfloat16]


def multiply(library, matrix, x, y, finish, threads=1):
    """Return the product's result, having checked that it wrote nothing after it."""
    guarded = torch.cat([y, torch.full_like(y[:1], 7)])
    library.multiply(matrix, x.data_ptr(), len(x), guarded.data_ptr(), finish, threads)
    assert (guarded[-1] == 7).all()
    return guarded[:-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 16), (48, 80), (80, 208), (1400, 48)])
def test_ragged_products_match_torch(library, dtype, threads, inputs, outputs):
    torch.manual_seed(0)
    gate, up = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
    gate_bias, up_bias = torch.randn(2, outputs)
    packer = Packer(library.lanes, dtype)
    plain, biased = packer.matrix(up), packer.matrix(gate, gate_bias)
    gated = packer.matrix(packer.interleave(gate, up), packer.interleave(gate_bias, up_bias))
    for rows in [*range(1, 15), 17, 49, 101]:
        # Exact in bfloat16, to which one build rounds them.
        x, y = torch.randn(rows, inputs).bfloat16().float(), torch.randn(rows, outputs)
        gates, ups = F.linear(x, gate.float(), gate_bias), F.linear(x, up.float())
        for matrix, finish, expected in [
            (plain, ASSIGN, ups),
            (biased, ADD, y + gates),
            (gated, GATE, F.silu(gates) * (ups + up_bias)),
        ]:
            actual = multiply(library, matrix, x, y, finish, threads)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_bfloat16_weights_keep_their_bits(library):
    weight = (torch.linspace(-1, 1, 256) * torch.logspace(-30, 30, 256)).view(16, 16).bfloat16()
    packer = Packer(library.lanes, torch.bfloat16)
    y = multiply(library, packer.matrix(weight), torch.eye(16), torch.zeros(16, 16), ASSIGN)
    assert torch.equal(y, weight.T.float())


def test_a_weight_beyond_float16_is_not_clipped(library):
    packer = Packer(library.lanes, torch.float16)
    matrix = packer.matrix(torch.full((16, 2), -(2.0**20)))
    y = multiply(library, matrix, torch.ones(1, 2), torch.zeros(1, 16), ASSIGN)
    assert (y == -(2**21)).all()


def test_extreme_gates_stay_finite(library):
    packer = Packer(library.lanes, torch.float16)
    gate, up = torch.tensor([[1e4, 0], [-1e4, 0]] * 8), torch.tensor([[1.0, 0]] * 16)
    matrix = packer.matrix(packer.interleave(gate, up))
    y = multiply(library, matrix, torch.ones(1, 2), torch.zeros(1, 16), GATE)
    torch.testing.assert_close(y[0], F.silu(gate[:, 0]))
