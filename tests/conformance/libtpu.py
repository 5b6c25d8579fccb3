"""Compiles what the device runs for a TPU that is not there."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import torch

from torch_tpu import _C, _compiler, _platform


@functools.cache
def topology(generation):
    os.environ.update(_platform.OFFLINE_LIBTPU, TPU_LOG_DIR="disabled")
    return _C.Topology(_platform.library_of("tpu"), f"{generation}:2x2")


@contextlib.contextmanager
def compiling_for_tpu(*generations, dynamic_shapes=False):
    """Lowers the ops inside for a TPU, runs them here, and then hands each program to libtpu.

    Yields a list that is filled with the programs' texts.
    """
    torch.tpu.synchronize()
    target, texts = _C.get_target(), []
    with tempfile.TemporaryDirectory() as folder, torch.tpu.set_dynamic_shapes(dynamic_shapes):
        _C.clear_programs()
        _C.set_target(_C.Target.tpu)
        _C.set_dump_directory(folder)
        try:
            yield texts
            torch.tpu.synchronize()
        finally:
            _C.set_dump_directory("")
            _C.set_target(target)
        texts += [path.read_text() for path in sorted(Path(folder).iterdir())]
    for generation in generations:
        for text in texts:
            topology(generation).compile(text, _compiler.default_options(_C.Target.tpu))
