"""Two devices in one process."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(torch.tpu.device_count() < 2, reason="needs two devices")


def test_copies_between_devices(mode):
    x = torch.arange(6.0, device="tpu:0").view(2, 3)
    moved = (x * 2).T.to("tpu:1")
    x.zero_()
    x[0].copy_(moved[:, 1] + 1)
    assert moved.device == torch.device("tpu:1")
    assert moved.tolist() == [[0, 6], [2, 8], [4, 10]]
    assert x.tolist() == [[7, 9, 11], [0, 0, 0]]


def test_loaded_bytes_move_between_devices_in_deterministic_mode(tmp_path):
    torch.save(torch.arange(3.0), tmp_path / "x.pt")
    torch.use_deterministic_algorithms(True)
    try:
        moved = torch.load(tmp_path / "x.pt", map_location="tpu:0").to("tpu:1")
    finally:
        torch.use_deterministic_algorithms(False)
    assert (moved + 1).tolist() == [1, 2, 3]


def test_a_model_split_over_two_devices(mode):
    def gradients(first, second):
        torch.manual_seed(0)
        a, b = torch.nn.Linear(4, 5).to(first), torch.nn.Linear(5, 1).to(second)
        b(a(torch.randn(3, 4).to(first)).tanh().to(second)).sum().backward()
        return a.weight.grad.cpu(), b.weight.grad.cpu()

    assert_close(gradients("tpu:0", "tpu:1"), gradients("cpu", "cpu"))


def test_the_current_device():
    with torch.tpu.device(1):
        assert torch.ones(1, device="tpu").device.index == torch.tpu.current_device() == 1
    assert torch.ones(1, device="tpu").device.index == 0


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="tpu:0 and tpu:1"):
        torch.ones(2, device="tpu:0") + torch.ones(2, device="tpu:1")


def test_each_device_has_a_generator():
    torch.manual_seed(3)
    first = torch.rand(5, device="tpu:0").tolist()
    assert torch.rand(5, device="tpu:1").tolist() == first
    assert torch.rand(5, device="tpu:0").tolist() != first
