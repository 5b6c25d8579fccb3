import os
import subprocess
import sys
import textwrap

from tests.environment import CHEAP_COMPILES, HAS_LIBTPU, IS_SIMULATED

os.environ.setdefault("TORCH_TPU_COMPILER_OPTIONS", CHEAP_COMPILES)
os.environ.setdefault("TORCH_TPU_CPU_DEVICES", "2")
# Some tests need a second device.
if os.environ.get("TORCH_TPU_PLATFORM") == "simulated":
    os.environ["TORCH_TPU_PLATFORM"] = "simulated:v6e-4"
os.environ["TORCH_TPU_CACHE_DIR"] = "none"
# TRL's trainers would otherwise report each use to the Hugging Face Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# So no test passes on the CPU unawares.
os.environ.setdefault("TORCH_TPU_FALLBACK", "error")

import pytest
import torch

from tests import support
from torch_tpu import _C, _settings

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/ir/golden")
    parser.addoption(
        "--ranks-on", default="simulated:v6e-4", help="the platform of test_on_chips.py's ranks"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("libtpu") and not HAS_LIBTPU:
        pytest.skip("libtpu is not installed, so nothing is compiled for a TPU")


@pytest.fixture(autouse=True)
def seeded_and_settled():
    """A failure on the device that a test leaves unread fails that test."""
    torch.manual_seed(0)
    _C.forget_sizes()
    with torch.tpu.set_dynamic_shapes(True):
        yield
    torch.tpu.synchronize()


@pytest.fixture
def users_options():
    """Without the cheap compile options, which hide some of XLA's rewrites and faults."""
    with support.users_options():
        yield


@pytest.fixture(
    params=[
        pytest.param((), id="here"),
        pytest.param(("v5e", "v6e"), id="libtpu", marks=pytest.mark.libtpu),
    ]
)
def generations(request):
    """The TPUs to compile for. With none, a test still checks the values of their lowerings."""
    return request.param


@pytest.fixture
def exact_sizes():
    with torch.tpu.set_dynamic_shapes(False):
        yield


@pytest.fixture(params=["debug", "strict", "fused"])
def mode(request):
    with torch.tpu.set_eager_mode(request.param):
        yield request.param


@pytest.fixture(params=["fused", "strict"])
def device(request):
    """The tpu, in each of the modes that do not wait for every op."""
    with torch.tpu.set_eager_mode(request.param):
        yield torch.device("tpu")


@pytest.fixture
def both(device):
    """`on_both`, in each of the modes that `device` sets."""
    return support.on_both


@pytest.fixture
def fallback_allowed():
    with _settings.within(all_threads=True, fallback=_C.FallbackPolicy.warn):
        yield


@pytest.fixture
def program_of(tmp_path):
    def text(function):
        torch.tpu.synchronize()
        _C.clear_caches()
        _C.set_dump_directory(str(tmp_path))
        function().cpu()
        _C.set_dump_directory("")
        (path,) = tmp_path.iterdir()
        text = path.read_text()
        path.unlink()
        return text

    return text


@pytest.fixture
def python():
    """Runs source text or a command line in a new interpreter, and returns what it printed.

    It gets the simulated TPU if this process is on that, and else the CPU plugin, since this
    process may hold the only accelerator. A variable that is given as None is unset.
    """
    platform = os.environ["TORCH_TPU_PLATFORM"] if IS_SIMULATED else "cpu"

    def run(program, status=0, **variables):
        arguments = ["-c", textwrap.dedent(program)] if isinstance(program, str) else program
        settings = {"TORCH_TPU_PLATFORM": platform, "GLOO_SOCKET_IFNAME": "lo"} | variables
        environment = {k: v for k, v in (os.environ | settings).items() if v is not None}
        child = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        assert child.returncode == status, child.stdout
        return child.stdout

    return run
