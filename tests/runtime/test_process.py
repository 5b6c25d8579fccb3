"""Loading, the environment, signals and forks. Most tests have a process of their own."""

import textwrap

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from _systole import chips
from torch_tpu import _built_for

FIRST_USE = """
import torch
assert torch.ones(2).sum() == 2
for _ in range(2):
    try:
        torch.ones(1, device="tpu").cpu()
    except RuntimeError as error:
        print("raised:", error)
"""


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TORCH_TPU_PLATFORM": "gpu"}, "tpu, cpu, cuda, none"),
        ({"TORCH_TPU_PLATFORM": __file__}, "cannot load it"),
        ({"TORCH_TPU_PLATFORM": "tpu", "TPU_LIBRARY_PATH": "/missing/libtpu.so"}, "/missing/"),
        ({"TORCH_TPU_EAGER_MODE": "lazy"}, "debug, strict, fused"),
        ({"TORCH_TPU_FALLBACK": "no"}, "warn, error, silent"),
        ({"TORCH_TPU_CPU_DEVICES": "0"}, "from 1 to"),
        ({"TORCH_TPU_COMPILER_OPTIONS": "xla_no_such_option=1"}, "xla_no_such_option"),
    ],
)
def test_a_bad_setting_raises_at_first_use(python, variables, message):
    reports = python(FIRST_USE, **variables).split("raised:")[1:]
    assert len(reports) == 2
    assert all(message in report for report in reports)


def test_tpus_are_found_on_the_bus(tmp_path):
    ids = [("0x1ae0", "0x006f"), ("0x1ae0", "0x0042"), ("0x10de", "0x0063"), ("0x1ae0", "0x0063")]
    for slot, (vendor, device) in enumerate(ids):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / f"{slot}/vendor").write_text(f"{vendor}\n")
        (tmp_path / f"{slot}/device").write_text(f"{device}\n")
    assert sorted(chips.tpus_on_bus(tmp_path)) == ["v5e", "v6e"]


CPU_PROGRAM = """
import sys, torch, torch.distributed as dist
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4, pin_memory=True):
    with torch.random.fork_rng():
        checkpoint(model, batch, use_reentrant=False).sum().backward()
    optimizer.step()
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(model[0].bias.data)
dist.barrier()
dist.destroy_process_group()
print("result", model[0].bias.tolist(), "xla_cpu_pjrt" in open("/proc/self/maps").read())
print("loaded", hasattr(torch, "tpu"), torch.accelerator.current_accelerator())
"""


def test_a_cpu_program_keeps_its_results_and_opens_no_plugin(python):
    with_us = python(CPU_PROGRAM).splitlines()[-2:]
    without = python(CPU_PROGRAM, TORCH_TPU_PLATFORM="none").splitlines()[-2:]
    assert with_us[0] == without[0]
    assert with_us[0].endswith("False")
    assert with_us[1] == "loaded True tpu"
    assert without[1].startswith("loaded False")


@pytest.mark.skipif(bool(chips.tpus_on_bus()), reason="this host has a TPU")
def test_the_lack_of_a_tpu_is_said_once(python):
    program = "import torch_tpu, torch; print(torch.ones(1, device='tpu').add(1).item())"
    notice, result = python(program, TORCH_TPU_PLATFORM=None).splitlines()
    assert "no TPU was found" in notice
    assert result == "2.0"
    assert python(program, TORCH_TPU_EAGER_MODE="strict") == "2.0\n"


def test_another_torch_gets_advice(python):
    output = python(
        """
        import sys, types
        sys.modules["torch_tpu._built_for"] = types.SimpleNamespace(TORCH_VERSION="1.0.0")
        import torch
        assert not hasattr(torch, "tpu")
        """
    )
    assert f"built for torch 1.0.0, but torch {_built_for.TORCH_VERSION}" in output
    assert "Rebuild it" in output


def test_googles_package_gets_advice(python, tmp_path):
    (tmp_path / "torch_tpu-0.2.0.dist-info").mkdir()
    (tmp_path / "torch_tpu-0.2.0.dist-info/METADATA").write_text("Name: torch_tpu\n")
    program = "import sys; sys.path.append(sys.argv[1]); import torch; print('imported')"
    output = python(["-c", program, tmp_path])
    assert "pip uninstall" in output
    assert "imported" in output


def test_a_forked_child_gets_an_error(python):
    output = python(
        """
        import os, torch
        x = torch.ones(3, device="tpu") * 2
        pending = x + 1
        if (child := os.fork()) == 0:
            for use in (lambda: x + 1, x.cpu, x.sum, torch.tpu.synchronize):
                try:
                    use()
                except RuntimeError as error:
                    print(error, flush=True)
            del x, pending
            raise SystemExit
        assert os.waitpid(child, 0)[1] == 0
        assert pending.tolist() == [3, 3, 3]
        """
    )
    assert output.count("Cannot re-initialize TPU in forked subprocess") == 4


@pytest.mark.parametrize("wait", ["torch.tpu.synchronize()", "x.cpu()"])
def test_ctrl_c_interrupts_a_wait(python, wait):
    """The work grows until it outlasts the signal's delay, however fast the device is."""
    program = f"""
        import os, signal, threading, time, torch
        def power(eye):
            x = eye
            for _ in range(16):
                x = x @ eye
            return x
        # A background job starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        size, finished, seconds = 512, True, 0
        # If waits were deaf to signals, it would grow for ever.
        while finished and seconds < 10:
            size *= 2
            eye = torch.eye(size).to("tpu")
            power(eye).cpu()
            x, start = power(eye), time.monotonic()
            try:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                {wait}
                time.sleep(60)
            except KeyboardInterrupt:
                finished, seconds = torch.tpu.current_stream().query(), time.monotonic() - start
        print("finished:", finished, "right:", x.sum().item() == size)
        """
    output = python(textwrap.dedent(program), TORCH_TPU_DYNAMIC_SHAPES="0")
    assert output == "finished: False right: True\n"


def test_an_integration_that_fails_harms_no_other(python):
    output = python(
        """
        import sys, types
        sys.modules["safetensors"] = types.ModuleType("safetensors")
        class PartialState:
            num_processes, device = 1, types.SimpleNamespace(type="tpu")
            def _reset_state(self): ...
        sys.modules["accelerate.state"] = types.SimpleNamespace(PartialState=PartialState)
        import os, torch
        assert torch.ones(1, device="tpu").item() == 1
        assert "tpu_dist" in torch.distributed.Backend.backend_list
        os.environ["WORLD_SIZE"] = "2"
        PartialState()
        """,
        status=1,
    )
    assert "could not adapt safetensors" in output and "is not available" not in output
    assert "would not synchronise gradients" in output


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


EXIT_WITH_WORK_PENDING = """
import torch
x = torch.ones(64, 64, device="tpu")
print("sum", x.sum().item())
for _ in range(200):
    x = (x @ x).tanh()
print("shape", tuple(x.shape))
"""


def test_exit_with_work_pending(python):
    """A script that ends with unread device work exits with status 0.

    pytorch/xla#4033
    """
    output = python(EXIT_WITH_WORK_PENDING)
    assert "sum 4096.0" in output
    assert "shape (64, 64)" in output
