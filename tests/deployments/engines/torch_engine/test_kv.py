import psutil
import pytest
import torch

from deployments.engines.torch_engine.kv import PagedKV


def make_kv(num_blocks=8, block_size=4):
    return PagedKV(
        num_layers=2,
        num_kv_heads=3,
        head_size=8,
        num_blocks=num_blocks,
        block_size=block_size,
        dtype=torch.float32,
        device=torch.device("cpu"),
    )


def test_rows_follow_the_block_table():
    assert make_kv().rows([5, 0, 7, 1], 3, 9).tolist() == [23, 0, 1, 2, 3, 28]
    assert make_kv(block_size=1).rows([5, 0, 7], 1, 3).tolist() == [0, 7]


def test_blocks_move_between_caches_with_all_their_layers():
    source, target = make_kv(), make_kv()
    data = torch.arange(2 * 8 * 6 * 8.0).view(2, 8, 6, 8)
    for layer in range(2):
        source.write(layer, source.rows([6, 2], 0, 8), data[layer])
    target.write_blocks([1, 3], source.read_blocks([6, 2]))
    for layer in range(2):
        assert torch.equal(target.read(layer, target.rows([1, 3], 0, 8)), data[layer])
    assert not target.read_blocks([0, 2, 4, 5, 6, 7]).any()


def test_blocks_that_were_read_are_a_copy():
    kv = make_kv()
    copy = kv.read_blocks([0])
    kv.write_blocks([0], torch.ones_like(copy))
    assert not copy.any()


def test_untouched_blocks_take_no_memory():
    before = psutil.Process().memory_info().rss
    kv = make_kv(num_blocks=2**20)  # 1.5 GiB
    kv.write_blocks([12345], kv.read_blocks([0]) + 1)
    assert psutil.Process().memory_info().rss - before < 2**26


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: make_kv(block_size=3), "power of two"),
        (lambda: make_kv(block_size=0), "power of two"),
        (lambda: make_kv(num_blocks=0), "num_blocks"),
        (lambda: make_kv().rows([0], 0, 5), "cannot hold 5 tokens"),
        (lambda: make_kv().read_blocks([8]), "block 8"),
        (lambda: make_kv().read_blocks([-1]), "block -1"),
        (lambda: make_kv().write_blocks([0, 1], make_kv().read_blocks([0])), "shape"),
        (lambda: make_kv().write_blocks([0], make_kv().read_blocks([0]).half()), "float16"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((ValueError, IndexError), match=message):
        misuse()
