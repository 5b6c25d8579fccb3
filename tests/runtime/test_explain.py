"""Each explanation names its cause and the user's line."""

import os
import pty
import re
import subprocess
import sys

import pytest
import torch

from tests.support import compiles
from torch_tpu import _C, _explain


@pytest.fixture(autouse=True)
def no_history():
    _C.clear_caches()
    _explain._programs.clear()
    _explain._cuts.clear()
    _explain._storm_reported.clear()


def latest():
    """The report on the latest program, which has to name the line just before the caller's."""
    report = torch.tpu.explain().rpartition("\nprogram ")[2]
    assert f"test_explain.py:{sys._getframe(1).f_lineno - 1} " in report.splitlines()[0]
    return report


def ones(*shape):
    return torch.ones(shape).to("tpu")


def test_reasons_for_programs():
    x = ones(8, 127)
    x.sum(0).cpu()
    assert "the first of its kind" in latest()
    ones(8, 128).sum(0).cpu()
    assert re.search(r"input 1 was f32\[8, ?127\] in program \d+, now f32\[8, ?128\]", latest())
    x.sum(1).cpu()
    assert "op 1, aten::sum.dim_IntList, has other sizes or fixed arguments" in latest()
    x.sum(1).cos().cpu()
    assert "op 2 was the cut" in latest()
    (kept := x.sum(1)).cos().cpu()
    assert "other results are still in use" in latest()
    [x.add(x, alpha=alpha).cpu() for alpha in (1, 2)]
    assert "an offset or coefficient changed" in latest()
    with torch.tpu.compiler.custom_compiler_options({"xla_optimization_level": "O1"}):
        x.sum(0).cpu()
        assert "compiler options differ" in latest()
    del kept


def test_causes_of_cuts():
    weight = ones(3).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    weight.sin().sum().backward()
    assert "cut by: the end of backward" in latest()
    optimizer.step()
    assert "cut by: the end of optimizer.step()" in latest()
    [weight.max().item() for _ in range(3)]
    assert re.search(r"by a read by the host\n  3 at test_explain.py:\d+ .*\.item\(\)", latest())
    _ = weight.exp(), torch.tpu.synchronize()
    assert "cut by: synchronize()" in latest()
    with torch.tpu.set_eager_mode("strict"):
        _ = weight.tan()
        assert "cut by: an op in Strict" in latest()


def test_a_storm_warns_once(exact_sizes):
    with pytest.warns(UserWarning, match="similar programs .* input 1 was .* Pad") as caught:
        for size in range(1, _explain.OP_STORM_SIZE + 4):
            ones(size).neg().cpu()
    (warning,) = caught
    assert (warning.filename, warning.lineno) == (__file__, sys._getframe().f_lineno - 2)


@pytest.mark.parametrize("eager_mode", ["fused", "strict"])
def test_forbidden_compiles_raise_and_lose_nothing(eager_mode):
    x = ones(3)
    with torch.tpu.set_eager_mode(eager_mode):
        x.neg().cpu()
        before = compiles()
        with torch.tpu.forbid_compiles():
            x.neg().cpu()
        refusal = pytest.raises(RuntimeError, match=r"test_explain.py:\d+ .* needs a new program")
        with refusal, torch.tpu.forbid_compiles():
            x.add_(1)
        assert torch.tpu.metrics()["compiles"] == before
        assert x.tolist() == [2, 2, 2]


def test_a_long_compile_is_announced_on_a_terminal():
    program = """if True:
        import torch, torch_tpu
        torch_tpu._explain.SLOW_COMPILE_SECONDS = 0
        torch_tpu._explain._WATCH_INTERVAL_SECONDS = 0.001
        x = torch.ones(8).to("tpu")
        for _ in range(300):
            x = x.sin()
        x.cpu()"""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TORCH_TPU_PLATFORM": "cpu"}
    subprocess.run([sys.executable, "-c", program], env=environment, stderr=theirs, check=True)
    os.close(theirs)
    assert "compiling a program for <string>:8" in os.read(ours, 4096).decode()
    os.close(ours)


def test_a_very_long_compile_is_announced_anywhere(python):
    output = python(
        """
        import torch, torch_tpu
        torch_tpu._explain.VERY_SLOW_COMPILE_SECONDS = 0
        torch_tpu._explain._WATCH_INTERVAL_SECONDS = 0.001
        x = torch.ones(8).to("tpu")
        for _ in range(300):
            x = x.sin()
        x.cpu()""",
        TORCH_TPU_COMPILER_OPTIONS=None,
    )
    assert "compiling a program for <string>:8" in output


def test_the_line_is_that_of_the_op_that_differs():
    _C.clear_caches()
    for case in range(2):
        x = torch.ones(3, 7, 11).to("tpu").exp()
        if case == 1:
            x = x.erfc()
        x.log().cpu()
    program = torch.tpu.explain().rpartition("\nprogram ")[2]
    assert "`x = x.erfc()`" in program.splitlines()[0]
