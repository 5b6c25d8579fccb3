import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.preflight.support import preflight, script
from torch_tpu import _platform

TRAINING = """
    import sys, torch
    model = torch.nn.Sequential()
    model.add_module("<i>layer", torch.nn.Linear(512, 1024))
    model.to("tpu", torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    narrow = torch.ones(32, 32, 32, 2).to("tpu") + 1  # </td><script>alert(1)</script>
    @torch.library.custom_op("test::host", mutates_args=(), device_types="cpu")
    def host(x: torch.Tensor) -> torch.Tensor:
        return x + 1
    host(torch.ones(3).to("tpu"))
    for rows in (64, 64, 64, 32, 32)[: int(sys.argv[1])]:
        x = torch.randn(rows, 512).to("tpu", torch.bfloat16)
        loss = model(x).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("loss", loss.item())
    print("peak", torch.tpu.max_memory_allocated(), torch.tpu.get_device_name())
"""


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """A preflight that computes, and all that it leaves."""
    folder = tmp_path_factory.mktemp("job")
    cpu = _platform.library_of("cpu")
    library, source = folder / "libtpu.so", Path(__file__).with_name("pretend_libtpu.c")
    include = Path(cpu).with_name("include")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", source, "-o", library], check=True)
    libtpu = {"TPU_LIBRARY_PATH": library, "PRETEND_WITH": _platform.library_of("tpu")}

    path = script(folder, TRAINING, "<b>train.py")
    bundle, page = folder / "job.bundle", folder / "job.html"
    done = preflight("--json", "--html", page, "--bundle", bundle, path, 4, **libtpu)
    assert done.status == 0, done.out + done.err
    return SimpleNamespace(script=path, bundle=bundle, page=page, libtpu=libtpu, run=done)
