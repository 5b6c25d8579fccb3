"""JAX functions and Pallas kernels, written as a user would, each beside its PyTorch twin."""

import functools

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention
from torch.tpu.pallas import jax_op


@jax_op("tests::normalize")
def normalize(x: jax.Array, weight: jax.Array, eps: float = 1e-5) -> tuple[jax.Array, jax.Array]:
    scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)
    return jnp.cumsum(x * scale * weight, -1), jnp.argmax(x, -1)


def normalize_in_torch(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-5).cumsum(-1), x.argmax(-1).int()


def elementwise(formula, *arrays):
    def kernel(*refs):
        refs[-1][...] = formula(*(ref[...] for ref in refs[:-1]))

    rows = pl.BlockSpec((8, arrays[0].shape[1]), lambda i: (i, 0))
    shape = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
    grid = (arrays[0].shape[0] // 8,)
    return pl.pallas_call(kernel, shape, grid=grid, in_specs=[rows] * len(arrays), out_specs=rows)(
        *arrays
    )


@jax.custom_vjp
def signed_square_in_jax(x: jax.Array) -> jax.Array:
    # To lower `sign`, Pallas asks which chip it is for.
    return elementwise(lambda x: jnp.sign(x) * x * x, x)


signed_square_in_jax.defvjp(
    lambda x: (signed_square_in_jax(x), x),
    lambda x, grad: (elementwise(lambda x, grad: 2 * jnp.abs(x) * grad, x, grad),),
)
signed_square = jax_op("tests::signed_square", signed_square_in_jax)


def tiled_product(a, b, tile):
    def kernel(a, b, result, total):
        @pl.when(pl.program_id(2) == 0)
        def start():
            total[...] = jnp.zeros_like(total)

        total[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
        result[...] = total[...].astype(result.dtype)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), a.dtype),
        grid=(a.shape[0] // tile, b.shape[1] // tile, a.shape[1] // tile),
        in_specs=[
            pl.BlockSpec((tile, tile), lambda i, j, k: (i, k)),
            pl.BlockSpec((tile, tile), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((tile, tile), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((tile, tile), jnp.float32)],
    )(a, b)


@jax_op("tests::matmul")
def matmul(a: jax.Array, b: jax.Array, *, tile: int = 128) -> jax.Array:
    product = functools.partial(tiled_product, tile=tile)
    differentiable = jax.custom_vjp(lambda a, b: product(a, b))
    differentiable.defvjp(
        lambda a, b: (product(a, b), (a, b)),
        lambda saved, grad: (product(grad, saved[1].T), product(saved[0].T, grad)),
    )
    return differentiable(a, b)


@jax_op("tests::library_attention")
def library_attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return flash_attention.flash_attention(query, key, value, causal=True, sm_scale=0.1)


# The op, its twin, and the shapes of its inputs.
CASES = {
    "function": (normalize, normalize_in_torch, [(5, 7), (7,)]),
    "elementwise": (signed_square, lambda x: x * x.abs(), [(16, 128)]),
    "matmul": (matmul, torch.mm, [(256, 256), (256, 128)]),
    "attention": (
        library_attention,
        functools.partial(F.scaled_dot_product_attention, is_causal=True, scale=0.1),
        [(1, 1, 256, 128)] * 3,
    ),
}
