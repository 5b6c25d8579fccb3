"""The host, the compiler and the device work side by side, and their timing changes no result."""

import signal
import threading

import pytest
import torch
from torch.testing import assert_close

from tests.simulated.support import COMPILE, EXECUTE, UPLOAD, Counted, Trainer, cut, in_background
from tests.support import dumped_programs, resident_mib
from tools import simulator
from torch_tpu import _C

HOLDS = {
    "compile": lambda: simulator.held("compile"),
    "launch": lambda: simulator.held("launch"),
    "execute": lambda: simulator.blocked(EXECUTE),
}


@pytest.mark.parametrize("hold", HOLDS)
def test_cuts_return_at_once(device, hold):
    _C.clear_caches()
    x = torch.zeros(3).to(device)
    with HOLDS[hold]():
        for _ in range(50):
            x.add_(1)
            cut()
        assert not torch.tpu.current_stream().query()
    assert x.tolist() == [50] * 3


def test_queued_launches_go_out_while_the_users_thread_does_nothing():
    _C.clear_caches()
    x, launches = torch.zeros(3).to("tpu"), Counted(EXECUTE)
    with simulator.held("compile"):
        for _ in range(40):
            x.add_(1)
            cut()
    launches.reach(40)


def test_an_earlier_value_is_read_without_waiting_for_later_work():
    early = torch.ones(3).to("tpu") + 1
    torch.tpu.synchronize()
    with simulator.held("launch"):
        late = early * 2
        cut()
        assert early.tolist() == [2, 2, 2]
    assert late.tolist() == [4, 4, 4]


def test_forward_runs_while_backward_is_recorded():
    trainer = Trainer()
    trainer.step()
    trainer.step()
    launches = Counted(EXECUTE)
    trainer.model[0].weight.register_hook(lambda _: launches.reach(3))
    trainer.step()
    assert "the start of backward" in torch.tpu.explain()


def test_an_optimizers_step_returns_before_its_launches():
    trainer, on_cpu = Trainer(), Trainer("cpu")
    for _ in range(3):
        on_cpu.step()
    trainer.step()
    trainer.step()
    trainer.backward()
    with simulator.held("launch"):
        trainer.optimizer.step()
    assert_close(trainer.state(), on_cpu.state(), atol=1e-3, rtol=1e-3)


SIDE_BY_SIDE = """
    import torch
    from tools import simulator
    x = torch.ones(3).to("tpu")
    with torch.tpu.set_eager_mode("strict"), simulator.held("compile"):
        y = x.exp().sin().cos().tanh()
        simulator.wait_for("{call}", 3)
        print("at once", simulator.count("{call}"))
    print(round(y[0].item(), 4))
"""


def test_programs_compile_and_load_side_by_side(python, tmp_path):
    expected = str(round(torch.ones(()).exp().sin().cos().tanh().item(), 4))
    for call in (COMPILE, "Executable_DeserializeAndLoad"):
        output = python(
            SIDE_BY_SIDE.format(call=call),
            TORCH_TPU_COMPILE_THREADS="3",
            TORCH_TPU_CACHE_DIR=str(tmp_path / "cache"),
        )
        assert output.split()[-4:] == ["at", "once", "3", expected]


SCRIPT = """
    import hashlib, sys, torch
    from tests.simulated.support import Trainer
    from tools import simulator
    from torch import nn
    if {seed}:
        for kind in simulator.KINDS:
            simulator.delay(kind, 0.03 if kind == "compile" else 0.002, seed={seed})
    trainer, norm = Trainer(), nn.BatchNorm1d(4).to("tpu")
    losses, copy = [], torch.empty(()).pin_memory()
    for step in range(8):
        with torch.tpu.set_eager_mode("strict" if step == 6 else "fused"):
            losses.append(trainer.step(range(3 + step % 4)).detach())
            norm(torch.randn(2 + step % 3, 4, device="tpu"))
            copy.copy_(losses[-1], non_blocking=True)
            losses[step // 2].item()
    values = [*trainer.state()[0], *losses, norm.running_var]
    print(hashlib.sha1(b"".join(x.detach().cpu().numpy().tobytes() for x in values)).hexdigest())
    print(torch.tpu.metrics()["launches"])
"""


@pytest.mark.parametrize("seed", [1, *(pytest.param(s, marks=pytest.mark.slow) for s in (2, 3))])
def test_timing_changes_neither_programs_nor_bits(python, tmp_path, seed):
    def run(threads, seed):
        folder = tmp_path / f"{threads}-{seed}"
        output = python(
            SCRIPT.format(seed=seed),
            TORCH_TPU_COMPILE_THREADS=str(threads),
            TORCH_TPU_DUMP_DIR=str(folder),
        )
        programs = {path.name.rpartition("-")[2]: path.read_text() for path in folder.iterdir()}
        return output.split()[-2:], programs

    assert run(1, 0) == run(8, seed)


def test_single_ops_compile_at_a_lower_effort_unless_the_user_has_chosen(python):
    output = python(
        """
        import torch
        from torch_tpu import _C
        dry_run = _C.DryRun()
        dry_run.shapes_only, dry_run.capacity, dry_run.locate = True, 2**30, lambda: 0
        _C.begin_dry_run(dry_run)
        x = torch.ones(3).to("tpu")
        cases = {"fused": {}, "strict": {}, "debug": {"xla_optimization_level": "O3"}}
        for torch.tpu.eager_mode, options in cases.items():
            with torch.tpu.compiler.custom_compiler_options(options):
                y = x.exp()
                torch.tpu.synchronize()
        programs = _C.dry_run_notes(_C.Target.named("tpu"))["programs"].values()
        print(*(options.get("xla_optimization_level") for _, options, *_ in programs))
        """
    )
    assert output.split()[-3:] == ["None", "O1", "O3"]


def test_unchanged_scalars_are_not_uploaded_again():
    x = torch.ones(3).to("tpu")
    (x * 1.25).cpu()
    uploads = Counted(UPLOAD)
    assert [(x * 1.25)[0].item() for _ in range(3)] == [1.25] * 3
    assert uploads() == 0
    assert (x * 1.75).tolist() == [1.75] * 3


def test_a_program_with_thousands_of_arguments():
    parts = [torch.tensor([float(i)]).to("tpu") for i in range(2100)]
    splits = torch.tpu.metrics()["splits"]
    with dumped_programs() as texts:
        assert torch.cat(parts).tolist() == list(range(2100))
    assert "%in2099" in texts[0]
    assert torch.tpu.metrics()["splits"] == splits


def test_a_newer_plugin_may_write_past_our_structs():
    simulator.overrun_structs(True)
    free, total = torch.tpu.mem_get_info()
    assert 0 < free <= total


@pytest.mark.parametrize("call", [EXECUTE, UPLOAD, "Buffer_ToHostBuffer", "Buffer_CopyToDevice"])
def test_while_one_thread_waits_for_the_plugin_another_records(call):
    x, calls = torch.ones(3).to("tpu"), Counted(call)

    def use_each_call():
        return (torch.ones(3).to("tpu") + x).to("tpu:1").tolist()

    with simulator.blocked(call), in_background(use_each_call) as waiting:
        calls.reach(1)
        y = x * 2 + 1
        assert torch.tpu.memory_allocated() > 0
        assert not waiting.done()
        simulator.reset()
    assert (waiting.result(), y.tolist()) == ([2] * 3, [3] * 3)


def test_while_one_thread_waits_for_a_held_transfer_another_computes():
    x, downloads = torch.ones(3).to("tpu"), Counted("Buffer_ToHostBuffer")
    with simulator.held("download"), in_background(x.tolist) as waiting:
        downloads.reach(1)
        y = x + 1
        torch.tpu.synchronize()
        assert not waiting.done()
        simulator.reset()
    assert (waiting.result(), y.tolist()) == ([1] * 3, [2] * 3)


def far_ahead(x):
    while True:
        x.add_(0)
        cut()


def event_after(work):
    def wait(x):
        _result = work(x)
        torch.tpu.current_stream().record_event().synchronize()

    return wait


def optimizer_step(x):
    weight = torch.nn.Parameter(x.clone())
    weight.grad = x
    torch.optim.SGD([weight], lr=0.1).step()


WAITS = {
    "a read for a compile": ("compile", lambda x: x.exp().cpu()),
    "a read for a launch": ("launch", lambda x: x.exp().cpu()),
    "a read for its copy": ("download", lambda x: x.cpu()),
    "backward for a compile": (
        "compile",
        lambda x: x.clone().requires_grad_().exp().sum().backward(),
    ),
    "backward for a launch": (
        "launch",
        lambda x: x.clone().requires_grad_().exp().sum().backward(),
    ),
    "an optimizer for a compile": ("compile", optimizer_step),
    "synchronize": ("launch", lambda x: (x.exp(), torch.tpu.synchronize())),
    "an event for a launch": ("launch", event_after(torch.exp)),
    "an event for a download": ("download", event_after(lambda x: x.to("cpu", non_blocking=True))),
    "an event for an upload": ("upload", event_after(lambda _: torch.ones(3).to("tpu"))),
    "a host that is far ahead": ("launch", far_ahead),
}


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_interrupts_each_wait(name):
    kind, wait = WAITS[name]
    x, main, done = torch.ones(3).to("tpu"), threading.get_ident(), threading.Event()
    torch.optim.SGD([x])
    torch.tpu.synchronize()
    _C.clear_caches()
    places = []

    def interrupt_if_stuck(_signal, frame):
        """Only a wait runs the handler again and again at one instruction."""
        places.append((frame, frame.f_lasti))
        if places[-3:] == [places[-1]] * 3 and not done.is_set():
            done.set()
            raise KeyboardInterrupt

    def keep_signalling():
        while not done.wait(0.01):
            signal.pthread_kill(main, signal.SIGINT)

    before = signal.signal(signal.SIGINT, interrupt_if_stuck)
    try:
        with simulator.held(kind), in_background(keep_signalling):
            try:
                with pytest.raises(KeyboardInterrupt):
                    wait(x)
            finally:
                done.set()
    finally:
        signal.signal(signal.SIGINT, before)
    assert (x + 1).tolist() == [2, 2, 2]


def test_a_host_that_is_far_ahead_holds_bounded_memory():
    total, batch, uploads = torch.zeros(()).to("tpu"), torch.ones(1 << 20), Counted(UPLOAD)
    total += batch.to("tpu").sum()
    torch.tpu.synchronize()
    before, most = resident_mib(), 0
    simulator.delay("launch", 0.01)
    launches = Counted(EXECUTE)
    for step in range(150):
        total += batch.to("tpu").sum()
        cut()
        most = max(most, step - launches())
    assert uploads() > 150
    assert most <= 20
    assert resident_mib() - before < 400
    assert total.item() == 151 << 20


EXIT = """
    import atexit, torch
    from tools import simulator
    if {reads}:
        atexit.register(lambda: print("read", x.tolist()))
    simulator.delay("launch", {launch})
    simulator.delay("compile", 0.2)
    torch.tpu.eager_mode = "strict"
    x = torch.zeros(2).to("tpu")
    for size in range(1, 30):
        y = torch.ones(size, device="tpu")
        for _ in range(20):
            x.add_(1)
    copy = x.to("cpu", non_blocking=True)
    print("ends")
"""


def test_exit_with_work_queued_is_clean(python):
    """Finishing that work would take longer than the test may."""
    assert python(EXIT.format(reads=False, launch=1)).split() == ["ends"]


def test_queued_work_is_there_for_a_later_exit_handler(python):
    output = python(EXIT.format(reads=True, launch=0), TORCH_TPU_COMPILE_THREADS="8")
    assert output.splitlines() == ["ends", "read [580.0, 580.0]"]
