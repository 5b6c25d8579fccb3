"""The runtime gets along with fork, threads and interpreter exit."""

import threading

import torch
from torch.utils.data import DataLoader, TensorDataset

EXIT_WITH_WORK_PENDING = """
import torch
x = torch.ones(64, 64, device="tpu")
print("sum", x.sum().item())
for _ in range(200):
    x = (x @ x).tanh()
print("shape", tuple(x.shape))
"""


def test_loader_workers_forked_after_device_use(device):
    """DataLoader workers forked after the device is busy still deliver every batch.

    pytorch/pytorch#2724
    """
    total = torch.ones(2, device=device) * 5
    assert total.tolist() == [5, 5]
    data = TensorDataset(torch.arange(48.0).view(24, 2))
    loader = DataLoader(
        data, batch_size=4, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for _ in range(2):
        for (batch,) in loader:
            total += batch.to(device, non_blocking=True).sum(0)
    assert total.tolist() == [1109, 1157]


def test_threads_run_ops_at_once(device):
    """Four threads computing on the device at once each get their own answer.

    pytorch/pytorch#197805
    """
    results, start = {}, threading.Barrier(4)

    def work(index):
        start.wait()
        x = torch.arange(index + 2, device=device)
        for _ in range(100):
            x = (x + index).abs()
        results[index] = x.tolist()

    threads = [threading.Thread(target=work, args=(i,), daemon=True) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert results == {i: [v + 100 * i for v in range(i + 2)] for i in range(4)}


def test_exit_with_work_pending(python):
    """A script that ends with unread device work exits with status 0.

    pytorch/xla#4033
    """
    output = python(EXIT_WITH_WORK_PENDING)
    assert "sum 4096.0" in output
    assert "shape (64, 64)" in output
