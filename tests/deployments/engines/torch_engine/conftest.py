import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads spin while they wait for each other, which is very slow on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
