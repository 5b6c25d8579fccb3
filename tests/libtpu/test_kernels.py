"""Mosaic compiles our kernels, and they take the memory that they should."""

import pytest
import torch

from tests.ops.test_long_attention import bytes_needed, program_for_tpu, slow
from tests.serving.test_attention import CASES, check, lowered_as

pytestmark = pytest.mark.libtpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_memory_on_a_tpu_is_linear(dtype):
    short, long = (program_for_tpu(length, dtype) for length in (4096, 8192))
    assert bytes_needed(long) <= 2.5 * bytes_needed(short)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_libtpu_compiles_the_kernel(case):
    with lowered_as("kernel", "v5e", "v6e"):
        check(*case)
