"""Each thread gets its own errors, and a `with` block always restores its setting."""

import concurrent.futures
import re
import threading

import pytest
import torch
from torch import nn

from tests import faults
from tests.support import compiles, dumped_programs
from torch_tpu import _C, _explain, _settings


def in_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_debug_mode_keeps_errors_in_their_thread():
    counts, one = torch.zeros(4).to("tpu"), torch.ones(1).to("tpu")
    good, bad = torch.tensor([0]).to("tpu"), torch.tensor([9]).to("tpu")
    stop = threading.Event()

    def offend():
        while not stop.is_set():
            with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
                counts.index_add_(0, bad, one)

    with torch.tpu.set_eager_mode("debug"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        offender = pool.submit(offend)
        try:
            for _ in range(500):
                counts.index_add_(0, good, one)
        finally:
            stop.set()
        offender.result()
    assert counts.tolist() == [500, 0, 0, 0]


@pytest.mark.parametrize("fault", [faults.bad_index, faults.failed_compile])
def test_a_failure_stops_neither_the_waits_nor_the_steps_of_another_thread(fault):
    failed = fault(torch.ones(2, device="tpu"))

    def train():
        weight = nn.Parameter(torch.ones(2, device="tpu"))
        weight.square().sum().backward()
        torch.optim.SGD([weight], lr=0.25).step()
        torch.tpu.synchronize()
        return weight.tolist()

    assert in_another_thread(train) == [0.5, 0.5]
    with pytest.raises(faults.ERRORS[fault]):
        torch.tpu.synchronize()
    with pytest.raises(faults.ERRORS[fault]):
        in_another_thread(failed.cpu)


BLOCKS = {
    "mode": (lambda: torch.tpu.set_eager_mode("strict"), lambda: torch.tpu.eager_mode),
    "shapes": (
        lambda: torch.tpu.set_dynamic_shapes(False),
        lambda: _settings.current().dynamic_shapes,
    ),
    "options": (
        lambda: torch.tpu.compiler.custom_compiler_options({"xla_embed_ir_in_executable": True}),
        lambda: _settings.current().xla_options.get("xla_embed_ir_in_executable"),
    ),
}


@pytest.mark.parametrize("when", ["entering", "leaving"])
@pytest.mark.parametrize("name", BLOCKS)
def test_an_interrupted_block_restores_its_setting(name, when, monkeypatch):
    block, current = BLOCKS[name]
    before, cut, cuts = current(), _C.cut_for_settings, []

    def interrupted():
        cut()
        cuts.append(None)
        if len(cuts) == (1 if when == "entering" else 2):
            raise KeyboardInterrupt

    monkeypatch.setattr(_C, "cut_for_settings", interrupted)
    with pytest.raises(KeyboardInterrupt), block():
        assert current() != before
    assert current() == before


@pytest.mark.slow
def test_ctrl_c_while_a_blocks_last_ops_compile(python):
    output = python(
        """
        import os, signal, threading, torch
        from torch import nn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        widths = [16 + i * 7 % 48 for i in range(25)]
        layers = [(nn.Linear(a, b), nn.LayerNorm(b), nn.GELU()) for a, b in zip(widths, widths[1:])]
        model, x = nn.Sequential(*sum(layers, ())).to("tpu"), torch.randn(8, 16).to("tpu")
        torch.tpu.eager_mode = "debug"
        try:
            with torch.tpu.set_eager_mode("fused"):
                y = model(x)
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            threading.Event().wait(5)
        except KeyboardInterrupt:
            print("mode", torch.tpu.eager_mode)
        """,
        TORCH_TPU_COMPILER_OPTIONS=None,
    )
    assert output.split()[-2:] == ["mode", "debug"]


def test_blocks_that_overlap_leave_the_setting_as_it_was():
    first, second = (torch.tpu.precision(one) for one in list(torch.tpu.Precision)[:2])
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert _settings.current().precision == _C.Precision.HIGH
    second.__exit__(None, None, None)
    assert _settings.current().precision is None


def test_a_repeated_block_reuses_its_settings_until_another_setting_changes():
    def inside():
        with _settings.within(dynamic_shapes=False):
            return _settings.current()

    first = inside()
    assert inside() is first
    with _settings.within(check_nan=not first.check_nan):
        assert (inside().check_nan, inside().dynamic_shapes) == (not first.check_nan, False)


def precisions_in(texts):
    return sorted(set(re.findall(r"precision (\w+)>", "".join(texts))))


def test_precision_holds_for_its_own_thread_and_its_backward():
    x = torch.ones(2, 2, device="tpu", requires_grad=True)
    with torch.tpu.precision(torch.tpu.Precision.HIGH):
        with dumped_programs() as others:
            in_another_thread(lambda: (x @ x).cpu())
        with dumped_programs() as own:
            (x @ x).sum().backward()
    assert precisions_in(others) == ["HIGHEST"]
    assert precisions_in(own) == ["HIGH"]


def test_compiler_options_hold_for_their_own_thread():
    x = torch.ones(3).to("tpu")
    x.exp().cpu()
    with torch.tpu.compiler.custom_compiler_options({"xla_embed_ir_in_executable": True}):
        before = compiles()
        in_another_thread(lambda: x.exp().cpu())
        assert compiles() == before
        # Both ops are pending on the one device, and must not share a program.
        other, own = in_another_thread(x.exp), x.exp()
        assert compiles() == before + 1
    assert other.tolist() == own.tolist()


def test_the_mode_holds_for_all_threads_and_an_assignment_ends_with_its_block():
    with torch.tpu.set_eager_mode("strict"):
        assert in_another_thread(lambda: torch.tpu.eager_mode) == "strict"
        torch.tpu.eager_mode, torch.tpu.check_nan = "debug", False
        assert torch.tpu.eager_mode == "debug"
    try:
        assert (torch.tpu.eager_mode, torch.tpu.check_nan) == ("fused", False)
    finally:
        torch.tpu.check_nan = True


def test_ctrl_c_while_an_optimizer_compiles_undoes_its_step():
    weight = nn.Parameter(torch.ones(7, 3).to("tpu"))
    weight.grad = torch.ones(7, 3).to("tpu")
    optimizer = torch.optim.Adam([weight])

    def interrupt(_miss):
        raise KeyboardInterrupt

    _C.clear_caches()
    _C.observe(interrupt, _explain.after_cut, _explain.after_departure)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
    finally:
        _C.observe(_explain.before_compile, _explain.after_cut, _explain.after_departure)
    assert (weight == 1).all()
    assert not optimizer.state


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
