"""Lowers and compiles for a TPU that is not there."""

import contextlib
import functools
import os

import torch

from tests.support import dumped_programs
from torch_tpu import _C, _libtpu, _platform, _settings

TPU = _C.Target.named("tpu")


@functools.cache
def topology(generation):
    os.environ.update(_libtpu.OFFLINE, TPU_LOG_DIR="disabled")
    return _C.Topology(_platform.library_of("tpu"), f"{generation}:2x2")


class RefusedByLibtpu(RuntimeError):
    """A program ran here, and does not compile for a TPU."""


@contextlib.contextmanager
def lowering_for_tpu(dynamic_shapes=False):
    """Lowers the ops inside for a TPU, and runs them here. This needs no libtpu."""
    torch.tpu.synchronize()
    with _settings.within(all_threads=True, lowered_for=TPU, dynamic_shapes=dynamic_shapes):
        yield
        torch.tpu.synchronize()


@contextlib.contextmanager
def compiling_for_tpu(*generations, dynamic_shapes=False):
    """Also hands each program to libtpu, once for each of the generations, if any.

    Yields a list that is filled with the programs' texts.
    """
    with dumped_programs() as texts, lowering_for_tpu(dynamic_shapes):
        yield texts
    for generation in generations:
        for text in texts:
            chips = topology(generation)
            try:
                chips.compile(text, TPU.options)
            except Exception as error:
                raise RefusedByLibtpu(error) from error
