"""Small programs, chosen to show where the lowerings for the CPU and for a TPU differ.

Each is a function and its inputs, which are uploaded before it runs.
"""

import torch
import torch.nn.functional as F
from torch import ones
from torch.nn.grad import conv1d_input, conv1d_weight


def bf16(*shape):
    return ones(shape, dtype=torch.bfloat16)


def i64(*shape):
    return ones(shape, dtype=torch.int64)


def padded_sum(x):
    torch.tpu.mark_dynamic(x, 0, max=8)
    return x.sum(0)


def write_row(x, row):
    x[0] = row
    return x


PROGRAMS = {
    # The same for both targets.
    "add": (torch.add, ones(2, 3), ones(3)),
    "donation": (torch.Tensor.mul_, ones(4), ones(4)),
    "checked_index": (lambda x, index: x[index], ones(5), i64(2)),
    "sort": (lambda x: x.sort().indices, ones(4)),
    "nonzero": (lambda x: x.nonzero_static(size=2), ones(4)),
    # The CPU plugin is kept from fusing these, or gets loops that it can vectorise.
    "softmax": (lambda x: x.softmax(1), ones(2, 8)),
    "sine": (torch.sin, ones(4)),
    "long_sum": (lambda x: x.sum(1), ones(2, 4096)),
    "padded_sum": (padded_sum, ones(5, 3)),
    "addcdiv": (torch.addcdiv, *ones(3, 32, 16, 3, 3)),
    "max_pool": (lambda x: F.max_pool2d(x, (1, 2), 1), ones(1, 1, 1, 3)),
    "index_copy_columns": (lambda x, i, y: x.index_copy(1, i, y), ones(2, 5), i64(1), ones(2, 1)),
    "write_bfloat16_row": (write_row, bf16(512, 128), bf16(128)),
    # Products and convolutions.
    "matmul_bfloat16": (torch.mm, bf16(2, 3), bf16(3, 4)),
    "matmul_transposed": (lambda a, b: a.T @ b, ones(64, 32), ones(64, 4)),
    "matmul_int64": (torch.mm, i64(2, 3), i64(3, 4)),
    "conv": (F.conv1d, ones(1, 2, 8), ones(2, 2, 3)),
    "conv_depthwise": (lambda x, w: F.conv1d(x, w, groups=2), ones(1, 2, 8), ones(2, 1, 2)),
    "conv_input_gradient": (
        lambda w, grad: conv1d_input((1, 1, 8), w, grad, stride=2),
        ones(1, 1, 2),
        ones(1, 1, 4),
    ),
    "conv_weight_gradient": (
        lambda x, grad: conv1d_weight(x, (4, 2, 3), grad, groups=2),
        ones(2, 4, 8),
        ones(2, 4, 6),
    ),
    # A TPU has no cheap float64, and compares faster than it gathers.
    "arange": (lambda out: torch.arange(0.5, 4, out=out), ones(4)),
    "searchsorted": (torch.searchsorted, ones(32), ones(2)),
}
