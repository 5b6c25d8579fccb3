"""Ops that return their operand on the device, or would if they did not fail in some way."""

import jax
import torch
from torch.tpu.pallas import jax_op


@jax_op("tests::uncompilable")
def _uncompilable(x: jax.Array) -> jax.Array:
    return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


@jax_op("tests::unlaunchable")
def _unlaunchable(a: jax.Array, b: jax.Array) -> jax.Array:
    """The CPU plugin compiles this product, and refuses it when it runs."""
    masked = jax.numpy.where(jax.lax.broadcasted_iota("int32", a.T.shape, 1) < 200, a.T, 0)
    return jax.numpy.matmul(masked, b, preferred_element_type="float32")


def failed_launch(x):
    a, b = (torch.ones(224, width).bfloat16().to("tpu") for width in (576, 8))
    return x + _unlaunchable(a, b).sum()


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
