"""Random programs over extreme values, on whose zeros, infinities and NaNs all devices must agree.

IEEE 754 fixes the result of most ops here, but not the last bits of `exp` and its kind, or which of
0 and -0 is the larger. So a program is drawn beside two copies in which those are changed, and a
step that makes much of the change is drawn again.
"""

import contextlib
import random
from math import inf, nan

import torch

NUMBERS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 3.0, 41.0, 0.3, -0.7, 100.0, -100.0, 1e8, -1e8]
NUMBERS += [1e-20, 1e20, 1e-30, -1e-30, 1e30, -1e30, 3e38, inf, -inf, nan]
# A sum of two has one order, and 37 columns fill both a vector loop and its remainder.
SHAPE = (2, 37)
INPUTS = 3

# Each takes two tensors and a Python number.
EXACT = {
    "x + y": lambda x, y, c: x + y,
    "x - y": lambda x, y, c: x - y,
    "y - x": lambda x, y, c: y - x,
    "x * y": lambda x, y, c: x * y,
    "x / y": lambda x, y, c: x / y,
    "y / x": lambda x, y, c: y / x,
    "x + c": lambda x, y, c: x + c,
    "c - x": lambda x, y, c: c - x,
    "x * c": lambda x, y, c: x * c,
    "x / c": lambda x, y, c: x / c,
    "x / row": lambda x, y, c: x / y[0],
    "x * column": lambda x, y, c: x * y[:, :1],
    "x / element": lambda x, y, c: x / y[0, 0],
    "x + zeros": lambda x, y, c: x + torch.zeros_like(x),
    "x * zeros": lambda x, y, c: x * torch.zeros_like(x),
    "x / full": lambda x, y, c: x / torch.full_like(x, c),
    "x * mask": lambda x, y, c: x * (y > 0),
    "mask / c": lambda x, y, c: (x >= 0).to(x.dtype) / c,
    "where": lambda x, y, c: torch.where(y <= x, x, y),
    "masked_fill": lambda x, y, c: x.masked_fill(y < 0, c),
    "-x": lambda x, y, c: -x,
    "abs": lambda x, y, c: x.abs(),
    "1 / x": lambda x, y, c: x.reciprocal(),
    "x * x": lambda x, y, c: x * x,
    "x ** 2": lambda x, y, c: x**2,
    "sum": lambda x, y, c: x.sum(0).expand(SHAPE),
    "flip": lambda x, y, c: x.flip(1),
    "cat": lambda x, y, c: torch.cat([x[1:], y[:1]]),
    "bfloat16": lambda x, y, c: x.bfloat16().to(x.dtype),
    "float64": lambda x, y, c: x.double().to(x.dtype),
}
EITHER_ZERO = {
    "maximum": lambda x, y, c: x.maximum(y),
    "relu": lambda x, y, c: x.relu(),
    "x - max": lambda x, y, c: x - x.amax(0),
    "x - min": lambda x, y, c: x - x.amin(0),
}
APPROXIMATE = {
    "sqrt": lambda x, y, c: x.sqrt(),
    "rsqrt": lambda x, y, c: x.rsqrt(),
    "exp": lambda x, y, c: x.exp(),
    "log": lambda x, y, c: x.log(),
    "log1p": lambda x, y, c: x.log1p(),
    "x ** y": lambda x, y, c: x**y,
    "sigmoid": lambda x, y, c: x.sigmoid(),
    "tanh": lambda x, y, c: x.tanh(),
    "softmax": lambda x, y, c: x.softmax(0),
    "logsumexp": lambda x, y, c: x.logsumexp(0).expand(SHAPE),
}
OPS = EXACT | EITHER_ZERO | APPROXIMATE


@contextlib.contextmanager
def subnormals_as_zero():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def kinds(x):
    """0 for a zero, 1 for any other finite number, 2 for an infinity and 3 for NaN."""
    return (x.abs() >= torch.finfo(x.dtype).tiny) * 1 + x.isinf() + 3 * x.isnan()


def disturbed(name, x, direction):
    if name in EITHER_ZERO:
        return torch.where(x == 0, direction * x.abs(), x)
    if name in APPROXIMATE:
        return torch.where(x == 1, x, x * (1 + direction * 2 * torch.finfo(x.dtype).eps))
    return x


def is_stable(x, copies):
    info = torch.finfo(x.dtype)
    # A library's function of a number this small may pass through a subnormal one.
    if ((x != 0) & (x.abs() < 16 * info.tiny)).any():
        return False
    rtol = max(1e-3, 16 * info.eps)
    return all(torch.allclose(copy, x, rtol=rtol, atol=0, equal_nan=True) for copy in copies)


class Program:
    def __init__(self, seed, dtype, length=6):
        draw = random.Random(seed)
        numbers = draw.choices(NUMBERS, k=INPUTS * SHAPE[0] * SHAPE[1])
        self.inputs = [x.clone() for x in torch.tensor(numbers, dtype=dtype).view(INPUTS, *SHAPE)]
        self.steps = []
        values, copies = list(self.inputs), [list(self.inputs), list(self.inputs)]
        with subnormals_as_zero():
            while len(self.steps) < length:
                name, other = draw.choice(list(OPS)), draw.randrange(len(values))
                number, sign = draw.choice(NUMBERS), draw.choice([1, -1])
                # The CPU rounds the number to the tensor's dtype for some ops, and CUDA does not.
                number = torch.tensor(number, dtype=dtype).item()
                result = OPS[name](values[-1], values[other], number)
                changed = [
                    disturbed(name, OPS[name](copy[-1], copy[other], number), direction)
                    for copy, direction in zip(copies, (sign, -sign), strict=True)
                ]
                if is_stable(result, changed) and not result.isnan().all():
                    self.steps.append((name, other, number))
                    for run, value in zip((values, *copies), (result, *changed), strict=True):
                        run.append(value)
        # Some rewrites need a value with one reader, and others a value with several.
        self.kept = [draw.randrange(INPUTS, len(values)), -1]
        self.expected = [values[i] for i in self.kept]

    def __call__(self, *inputs):
        values = list(inputs)
        for name, other, number in self.steps:
            values.append(OPS[name](values[-1], values[other], number))
        return [values[i] for i in self.kept]
