"""The stage that tries attention's long forms, and functions from JAX."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._jax import loading
from .._serving.attention import Attention, CacheShape, Layer
from .._serving.batches import Chunk, Layout
from .._serving.buckets import upload
from .checks import Checks, Skipped, as_on_cpu, causal_attention, is_real_tpu, require_close, tpu

_PAGE = 16
_BFLOAT16_TOLERANCE = 3e-2


def _long_attention(operands: Tensor) -> tuple[Tensor, Tensor]:
    if operands.device.type == "cpu":
        operands = operands.float()
    mixed = causal_attention(*operands.requires_grad_())
    (gradient,) = torch.autograd.grad(mixed, operands, operands[0].detach() / 4)
    return mixed.detach().float(), gradient.float()


def _paged_attention(tokens: int, heads: int, key_heads: int, width: int) -> None:
    """A prompt, and then one more token."""
    operands = [torch.randn(tokens, n, width).bfloat16() for n in (heads, key_heads, key_heads)]
    query, key, value = (x.float().transpose(0, 1) for x in operands)
    want = causal_attention(query, key, value).transpose(0, 1)
    pages = (torch.randperm(tokens // _PAGE) + 1).tolist()
    caches = CacheShape(1, _PAGE, key_heads, width, torch.bfloat16).allocate(len(pages) + 1)
    for start, end in ((0, tokens - 1), (tokens - 1, tokens)):
        layout = Layout(tokens, 4, len(pages), _PAGE)
        batch = layout.fields_of(upload(layout.pack([Chunk([0] * (end - start), start, pages)])))
        padded = (F.pad(x[start:end], (0, 0, 0, 0, 0, tokens - end + start)) for x in operands)
        mixed = Attention(layout, batch, caches, torch.bfloat16)(
            Layer(0, 1 / math.sqrt(width)), *(x.to("tpu") for x in padded)
        )
        require_close(mixed.cpu()[: end - start].float(), want[start:end], _BFLOAT16_TOLERANCE)


def _from_jax(is_pallas: bool) -> None:
    try:
        loading.load()
    except ImportError as error:
        raise Skipped(error) from None
    import jax
    from jax.experimental import pallas

    def body(x: jax.Ref, result: jax.Ref) -> None:
        result[...] = x[...] * x[...] + 1

    def kernel(x: jax.Array) -> jax.Array:
        result: jax.Array = pallas.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
        return result

    def formula(x: jax.Array) -> jax.Array:
        return x * x + 1

    function, x = kernel if is_pallas else formula, torch.randn(8, 128)
    require_close(
        tpu.pallas.jax_op(f"selftest::{function.__name__}")(function)(x.to("tpu")), x * x + 1
    )


def _widest_kernels() -> None:
    if not is_real_tpu():
        raise Skipped("only a TPU has the VMEM that they might not fit in")
    operands = torch.randn(3, 1, 2, 4096, 256).bfloat16()
    as_on_cpu(_long_attention, operands, tolerance=_BFLOAT16_TOLERANCE)()
    _paged_attention(2048, 64, 8, 128)


def kernels(quick: bool) -> Checks:
    operands = torch.randn(3, 1, 1, 1152, 64).bfloat16()
    yield "long_attention", as_on_cpu(_long_attention, operands, tolerance=_BFLOAT16_TOLERANCE)
    yield "paged_attention", functools.partial(_paged_attention, 64, 4, 2, 128)
    yield "jax_op", functools.partial(_from_jax, False)
    yield "pallas", functools.partial(_from_jax, True)
    yield "widest_kernels", _widest_kernels
