"""Products and convolutions run in every dtype, order in memory and size, exact or padded.

The CPU plugin picks a kernel by all of these, and finds that it has none only at the launch. The
elements are -1, 0 and 1, so that every dtype holds the results exactly.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import compiles, on_both, poisoned_padding

pytestmark = pytest.mark.usefixtures("users_options")
slow = pytest.mark.slow
FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64]
INTEGERS = [torch.int8, torch.int32, torch.int64]

# Each takes a matrix on the host and returns it on the device, stored or computed in its own way.
FORMS = {
    "plain": lambda x, device: x.to(device),
    "transposed": lambda x, device: x.mT.contiguous().to(device).mT,
    "computed from a transpose": lambda x, device: -(-x).mT.contiguous().to(device).mT.contiguous(),
}


def signs(shape, dtype):
    return torch.randint(-1, 2, shape).to(dtype)


def assert_exact_and_padded(step, lengths):
    """`step(device, length)` gives the CPU's results at the first length and, padded, the rest."""
    for length in (*lengths, lengths[-1] - 2):
        before = compiles()
        with poisoned_padding():
            assert_close(*on_both(lambda device, n=length: step(device, n)), rtol=0, atol=0)
    assert compiles() == before


def sweep_products(dtype, batches, sizes, forms, lengths, multiply=torch.matmul):
    def step(device, length):
        operands = []
        for batch, size, (left, right) in itertools.product(batches, sizes, forms):
            m, k, n = (length if x is None else x for x in size)
            a, b = signs((*batch, m, k), dtype), signs((*batch, k, n), dtype)
            operands.append((FORMS[left](a, device), FORMS[right](b, device)))
        return [multiply(a, b) for a, b in operands]

    assert_exact_and_padded(step, lengths)


# Rows, inner size and columns. None stands for the length that varies.
SIZES = [(8, None, 72), (None, 40, 24), (72, 8, None), (1, None, 24), (24, None, 1), (2, None, 3)]


def test_bfloat16_products_with_transposes():
    forms = [(form, "plain") for form in FORMS] + [("transposed", "transposed")]
    sweep_products(torch.bfloat16, [(), (1,)], SIZES[:1], forms, (21, 27))


@slow
@pytest.mark.parametrize("batch", [(), (1,), (3,)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_products(dtype, batch):
    if dtype == torch.bfloat16:
        sizes, forms = SIZES, list(itertools.product(FORMS, FORMS))
    else:
        sizes, forms = SIZES[::2], list(zip(FORMS, reversed(FORMS), strict=True))
    sweep_products(dtype, [batch], sizes, forms, (21, 27))


@slow
def test_large_bfloat16_products():
    sizes = [(8, None, 576), (576, None, 8), (None, 192, 576)]
    sweep_products(torch.bfloat16, [()], sizes, list(itertools.product(FORMS, FORMS)), (210, 222))


@slow
def test_int8_products_into_int32():
    forms = list(itertools.product(FORMS, FORMS))
    sweep_products(torch.int8, [()], SIZES[:3], forms, (21, 27), torch._int_mm)


# Channels in and out, the kernel's size, the image's height, and options.
CONVOLUTIONS = [
    (4, 8, 3, 5, {"padding": 1}),
    (16, 24, 1, 2, {}),
    (8, 8, 3, 5, {"groups": 8}),
    (8, 4, 3, 5, {"groups": 2, "stride": 2}),
    (8, 160, 3, 1, {"padding": 1}),
]


@slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
def test_convolutions_and_their_gradients(dtype, layout):
    def step(device, length):
        results = []
        for channels, out, size, height, options in CONVOLUTIONS:
            shapes = (2, channels, height, length), (out, channels // options.get("groups", 1))
            x = signs(shapes[0], dtype).to(device, memory_format=layout).requires_grad_()
            w = signs((*shapes[1], size, size), dtype).to(device).requires_grad_()
            y = F.conv2d(x, w, **options)
            results += [y, *torch.autograd.grad(y, (x, w), signs(y.shape, dtype).to(device))]
        return results

    assert_exact_and_padded(step, (21, 25))


def test_bfloat16_lora_at_a_second_length():
    def program(device):
        sizes = (576, 8), (8, 192), (576, 192)
        down, up, base = (nn.Linear(*size, bias=False).to(device) for size in sizes)
        base.requires_grad_(False)
        grads = []
        for length in (105, 111):
            x = torch.randn(2, length, 576).to(device).requires_grad_()
            with torch.autocast(device.type, torch.bfloat16):
                y = base(x) + up(down(x)) * 2
            y.float().square().mean().backward()
            grads += [down.weight.grad.cpu(), up.weight.grad.cpu()]
            down.zero_grad()
            up.zero_grad()
        return grads

    assert_close(*on_both(program), rtol=0.05, atol=1e-3)
