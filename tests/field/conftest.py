import pytest
import torch

from tests.support import compiles, on_both, to_cpu


@pytest.fixture(params=["fused", "strict"])
def device(request):
    with torch.tpu.set_eager_mode(request.param):
        yield torch.device("tpu")


@pytest.fixture
def sync():
    return torch.tpu.synchronize


@pytest.fixture
def loop(device):
    """Drains the generator `program(dev)` on both devices, reading each step's output.

    Returns the device's outputs, the CPU's, and the compiles after `warmup` steps.
    """

    def run(program, warmup):
        torch.manual_seed(0)
        want = [to_cpu(out) for out in program(torch.device("cpu"))]
        torch.manual_seed(0)
        steps = program(device)
        got = [to_cpu(next(steps)) for _ in range(warmup)]
        before = compiles()
        got += [to_cpu(out) for out in steps]
        return got, want, compiles() - before

    return run


@pytest.fixture
def both(device):
    """`on_both`, in each of the modes that `device` sets."""
    return on_both
