import io
import random

import gguf
import pytest
import torch
import torch.nn.functional as F

from deployments.engines.torch_engine.model.quantised import Quantised, quantise
from deployments.engines.torch_engine.native.packing import Packer
from tests.deployments.engines.torch_engine.native.conftest import HOSTED, LOADED, built_for
from tests.tiny_gguf import random_blocks

pytestmark = built_for([*LOADED, *HOSTED])

QUANTISED = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]
DTYPES = {"F16": "float16", "BF16": "bfloat16"}


def block_size(format):
    return max(2, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0])


def random_weight(format, outputs, inputs, seed=0):
    if format.endswith("K"):
        return Quantised(format, (outputs, inputs), random_blocks(format, (outputs, inputs), seed))
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed)) / 8
    return (
        weight.to(getattr(torch, DTYPES[format])) if format in DTYPES else quantise(weight, format)
    )


def as_floats(weight):
    return weight.dequantise() if isinstance(weight, Quantised) else weight.float()


def exact_rows(rows, inputs):
    """Rows that neither bfloat16 nor bytes round, with another scale for each 32 inputs."""
    x = torch.randint(-20, 21, (rows, -(-inputs // 32), 32)).float()
    x[..., 4:8] = torch.tensor([0, 127, -127, 0])  # With the others, these just fit short sums.
    return (
        (x * 2.0 ** torch.randint(-10, -6, (*x.shape[:2], 1))).flatten(1)[:, :inputs].contiguous()
    )


class Matrix:
    def __init__(self, library, weight, bias=None, dtype="float16"):
        file = io.BytesIO()
        dtype = "bfloat16" if getattr(weight, "dtype", None) == torch.bfloat16 else dtype
        panels, bias, *rest = Packer(library, dtype, file).matrix(weight, bias)
        self.memory = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()  # aligned
        bias = library.ffi.NULL if bias is None else address(library, self.memory[bias:])
        self.struct = library.ffi.new(
            "Matrix *", [address(library, self.memory[panels:]), bias, *rest]
        )


def address(library, tensor):
    return library.ffi.cast("void *", tensor.data_ptr())


def multiply(library, x, y, threads=1, **matrices):
    """Finish each product in `y` as its keyword says, and check that nothing after it changes."""
    guarded = torch.cat([y, torch.full_like(y[:1], 7)])
    target, stride = address(library, guarded), y.shape[1]
    products = [(m.struct, target, stride, getattr(library.c, how)) for how, m in matrices.items()]
    scratch = torch.empty(library.c.multiply_scratch(*x.shape), dtype=torch.uint8)
    arguments = address(library, x), len(x), address(library, scratch), threads
    library.c.multiply(library.ffi.new("Product[]", products), len(products), *arguments)
    assert (guarded[-1] == 7).all()
    return guarded[:-1]


@pytest.mark.parametrize("format", [*DTYPES, *QUANTISED])
def test_products_of_random_shapes_match_torch(library, format):
    rng, block = random.Random(format), block_size(format)
    torch.manual_seed(0)
    for rows in [*range(1, 15), 17, 49, 131]:
        inputs, outputs = block * rng.randint(1, max(2, 200 // block)), 16 * rng.randint(1, 7)
        gate, up = (random_weight(format, outputs, inputs, seed) for seed in (1, 2))
        x, y, bias = exact_rows(rows, inputs), torch.randn(rows, outputs), torch.randn(outputs)
        gates, ups = F.linear(x, as_floats(gate), bias), F.linear(x, as_floats(up))
        biased, plain = Matrix(library, gate, bias), Matrix(library, up)
        for matrices, expected in [
            ({"ASSIGN": plain}, ups),
            ({"ADD": biased}, y + gates),
            ({"SILU": biased, "SCALE": plain}, F.silu(gates) * ups),
        ]:
            actual = multiply(library, x, y, rng.choice([1, 3]), **matrices)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_products_of_different_formats_share_their_rows(library):
    gate, up = random_weight("Q4_K", 48, 256), random_weight("Q6_K", 48, 256)
    rest, x = random_weight("F16", 48, 256), exact_rows(20, 256)
    weights = {"SILU": gate, "SCALE": up, "ADD": rest}
    matrices = {finish: Matrix(library, weight) for finish, weight in weights.items()}
    gates, ups, added = (F.linear(x, as_floats(weight)) for weight in weights.values())
    actual = multiply(library, x, torch.zeros(20, 48), 2, **matrices)
    torch.testing.assert_close(actual, F.silu(gates) * ups + added, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("format", [*DTYPES, *QUANTISED])
def test_packed_weights_read_back_as_the_gguf_package_reads_them(library, format):
    weight = random_weight(format, 37, 512)
    matrix, rows = Matrix(library, weight), torch.empty(37, 512)
    for output, row in enumerate(rows):
        library.c.read_row(matrix.struct, output, address(library, row))
    assert torch.equal(rows, as_floats(weight))
    if format in QUANTISED[:-1]:  # MXFP4's scales take a byte more.
        assert matrix.memory.nbytes == weight.blocks.nbytes // 37 * (37 + -37 % (4 * library.lanes))


@pytest.mark.parametrize("format", QUANTISED[:-1])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_quants_and_rows_overflow_no_sum(library, format, byte):
    weight = random_weight(format, 16, 256)
    traits = library.c.traits_of(library.formats[format])
    blocks = weight.blocks.reshape(-1, traits.bytes)
    blocks[:, : traits.halves_at] = blocks[:, traits.halves_at + 2 * traits.halves :] = byte
    pair, rounded_up = [1.0, 1.0] + [0.0] * 14, [31.6, 31.6, 0, 0] * 3 + [30.6, 30.8, 0, 0]
    x = torch.tensor([[1.0] * 16, pair, rounded_up]).repeat(1, 16)
    x = torch.cat([x, -x])
    actual = multiply(library, x, torch.zeros(6, 16), ASSIGN=Matrix(library, weight))
    rounding = 2e-2 if format == "Q8_0" else 2e-3  # Short sums leave fewer bits for equal inputs.
    torch.testing.assert_close(actual, F.linear(x, as_floats(weight)), atol=1e-4, rtol=rounding)


def test_rows_are_rounded_to_the_nearest_byte_of_their_run(library):
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    x[0], x[1, 3], x[2, 40], x[3, 7] = 0, 1e4, torch.nan, torch.inf
    identity = Matrix(library, quantise(torch.eye(64) * 127, "Q8_0"))
    actual = multiply(library, x, torch.zeros(9, 64), ASSIGN=identity) / 127
    assert not actual[2:4].isfinite().any()
    pairs = x.view(9, 2, 16, 2)
    peaks = torch.maximum(pairs.abs().amax(3), pairs.sum(3).abs()).amax(2)
    peaks = torch.maximum(
        peaks, x.view(9, 2, 2, 4, 2, 2).abs().sum((3, 5)).amax((2, 3)) * 127 / 251
    )
    half_steps = peaks.repeat_interleave(32, 1) / 254
    assert ((actual - x).abs() <= 1.001 * half_steps)[[0, 1, *range(4, 9)]].all()


def test_a_format_without_a_kernel_takes_16_bits_with_a_notice(library, caplog):
    weight, x = random_weight("Q4_1", 16, 64), exact_rows(3, 64)
    actual = multiply(library, x, torch.zeros(3, 16), ASSIGN=Matrix(library, weight))
    torch.testing.assert_close(actual, F.linear(x, as_floats(weight).half().float()))
    assert "No kernel reads Q4_1" in caplog.text


def test_bfloat16_weights_keep_their_bits(library):
    weight = (torch.linspace(-1, 1, 256) * torch.logspace(-30, 30, 256)).view(16, 16).bfloat16()
    y = multiply(library, torch.eye(16), torch.zeros(16, 16), ASSIGN=Matrix(library, weight))
    assert torch.equal(y, weight.T.float())


def test_a_weight_beyond_float16_is_not_clipped(library):
    matrix = Matrix(library, torch.full((16, 2), -(2.0**20)))
    assert (
        multiply(library, torch.ones(1, 2), torch.zeros(1, 16), ASSIGN=matrix) == -(2**21)
    ).all()


def test_extreme_gates_stay_finite(library):
    gate = torch.tensor([[1e4, 0], [-1e4, 0]] * 8)
    y = multiply(library, torch.ones(1, 2), torch.zeros(1, 16), SILU=Matrix(library, gate))
    torch.testing.assert_close(y[0], F.silu(gate[:, 0]))
