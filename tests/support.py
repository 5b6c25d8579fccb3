"""Helpers for all tests."""

import contextlib
import gc
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map_only

from _systole.host import resident_bytes
from torch_tpu import _C, _settings

PROJECT = Path(__file__).resolve().parents[1]
needs_torch_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch lacks it")


def to_cpu(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), tree)


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), tree)


def on_tpu(function, *arguments):
    """Calls the function on copies of the arguments on the tpu, and brings its result back."""
    return moved(function(*moved(arguments, "tpu")), "cpu")


def assert_as_on_cpu(function, *arguments, **tolerances):
    got, want = on_tpu(function, *arguments), function(*moved(arguments, "cpu"))
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def on_both(program):
    """Runs `program(device)` from one seed, and returns the tpu's result and the CPU's."""
    results = []
    for device in ("tpu", "cpu"):
        torch.manual_seed(0)
        results.append(to_cpu(program(torch.device(device))))
    return results


def fused_and_strict(test):
    """Runs the test in both modes, with users' compile options."""
    test = pytest.mark.usefixtures("mode", "users_options")(test)
    return pytest.mark.parametrize("mode", ["fused", "strict"], indirect=True)(test)


def total(name):
    torch.tpu.synchronize()
    return torch.tpu.metrics()[name]


def compiles():
    return total("compiles")


def users_emitters():
    """For code that may be padded: the cheap emitters take exponential time on masked windows."""
    return compile_options(_settings.current().xla_options | {"xla_cpu_use_fusion_emitters": True})


@contextlib.contextmanager
def poisoned_padding():
    """Bounded programs fill their padding with NaNs and extreme integers."""
    with _settings.within(all_threads=True, check_padding=True):
        yield
        torch.tpu.synchronize()


def compile_options(options):
    """Replaces XLA's options. `custom_compiler_options` can only add to them."""
    return _settings.within(all_threads=True, xla_options=options)


@contextlib.contextmanager
def users_options():
    """Compiles with XLA's options as users get them, here and in the processes started inside."""
    with mock.patch.dict(os.environ), compile_options(_settings.current().lowered_for.options):
        os.environ.pop("TORCH_TPU_COMPILER_OPTIONS", None)
        _C.clear_caches()
        try:
            yield
        finally:
            _C.clear_caches()


@contextlib.contextmanager
def dumped_programs(located=False):
    """Yields a list that is filled, at the end, with the text of each program that ran inside.

    The ops' names and lines are left out, unless `located` asks for them.
    """
    torch.tpu.synchronize()
    texts = []
    with tempfile.TemporaryDirectory() as folder:
        _C.clear_caches()
        _C.set_dump_directory(folder)
        try:
            yield texts
            torch.tpu.synchronize()
        finally:
            _C.set_dump_directory("")
        for path in sorted(Path(folder).iterdir()):
            text = path.read_text()
            texts.append(text if located else re.sub(r" loc\(#op\d+\)|#op\d+ = .*\n", "", text))


@contextlib.contextmanager
def spare_memory(size):
    """The device has so many bytes beyond what its tensors take now."""
    gc.collect()
    limit = torch.tpu.memory_allocated() + size
    torch.tpu.set_per_process_memory_fraction(limit / torch.tpu.mem_get_info()[1])
    try:
        yield
    finally:
        torch.tpu.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def resident_mib():
    return resident_bytes() / 2**20
