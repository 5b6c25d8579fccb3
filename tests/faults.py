"""Ops that return their operand on the device, or would if they did not fail in some way."""

import jax
import torch
from torch.tpu.pallas import jax_op


@jax_op("tests::uncompilable")
def _uncompilable(x: jax.Array) -> jax.Array:
    return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def bad_index(x):
    return x + x.detach().flatten()[torch.tensor(x.numel()).view(1).to(x.device)].sum()


def failed_compile(x):
    if x.is_cpu:
        raise RuntimeError("no_such_kernel")
    return x + _uncompilable(x.detach())


def lack_of_memory(x):
    if x.is_cpu:
        raise torch.OutOfMemoryError
    return x + x.new_zeros(2**39).sum()


ERRORS = {
    bad_index: IndexError,
    failed_compile: RuntimeError,
    lack_of_memory: torch.OutOfMemoryError,
}
