"""A TPU's programs compute a float64 scalar from its bits, since they cannot bitcast it."""

import math
import random
import struct
import sys

import torch

from tests.for_tpu import compiling_for_tpu

EDGES = [
    0.0,
    1.0,
    0.1,
    math.pi,
    2.0**-16,
    2.0**17,
    sys.float_info.min,
    sys.float_info.max,
    math.inf,
]


def test_every_normal_number_arrives_exactly(generations, users_options):
    drawn = struct.unpack("100d", random.Random(0).randbytes(800))
    numbers = [0.3, math.nan, *EDGES, *(-x for x in EDGES), *drawn]
    one = torch.ones(1, dtype=torch.float64).to("tpu")
    with compiling_for_tpu(*generations) as texts:
        got = [(one * number).item() for number in numbers]
    assert list(map(repr, got)) == list(map(repr, numbers))
    assert not any(
        "(tensor<i64>) -> (tensor<f64>)" in line and "bitcast" in line
        for text in texts
        for line in text.splitlines()
    )
