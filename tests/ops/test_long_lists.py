"""Joining many tensors is quick to compile, and a new number of them compiles nothing."""

import re

import pytest
import torch
from torch.testing import assert_close

from tests.support import compiles, dumped_programs, moved, on_both, poisoned_padding, total


@pytest.mark.parametrize(
    ("join", "shape"),
    [
        (torch.stack, lambda i: ()),
        (torch.cat, lambda i: (3,)),
        (lambda parts: torch.cat(parts, 1), lambda i: (2, 3, 2)),
        (lambda parts: torch.cat(parts, -1), lambda i: (2, i % 4)),
    ],
)
def test_no_instruction_has_many_operands(join, shape):
    parts = [torch.randn(shape(i)) for i in range(113)]
    with dumped_programs() as texts:
        assert_close(join(moved(parts, "tpu")).cpu(), join(parts))
    operands = re.findall(r'concatenate"\((.*?)\)', "".join(texts))
    assert max(names.count("%") for names in operands) <= 64


def test_parts_of_one_bounded_size_need_no_offsets():
    with poisoned_padding(), dumped_programs() as texts:
        for size in (5, 6, 7):
            parts = [torch.randn(size, 2) for _ in range(70)]
            assert_close(torch.cat(moved(parts, "tpu")).cpu(), torch.cat(parts))
    assert len(texts) == 2
    assert "dynamic_update_slice" not in "".join(texts)


@pytest.mark.parametrize("dim", [0, 1])
def test_unequal_parts_of_bounded_sizes_need_no_write_each(dim):
    with poisoned_padding(), dumped_programs() as texts:
        for step in range(3):
            sizes = [2 if i == 4 else 1 + (i + step) * (i + 2) % 7 for i in range(11)]
            parts = [torch.randn(size, 3).movedim(0, dim).contiguous() for size in sizes]
            assert_close(torch.cat(moved(parts, "tpu"), dim).cpu(), torch.cat(parts, dim))
    assert "gather" in "".join(texts) and "dynamic_update_slice" not in "".join(texts)


@pytest.mark.slow
def test_a_long_list_whose_parts_all_vary_stops_compiling():
    counts = []
    with poisoned_padding():
        for _ in range(7):
            parts = [torch.randn(size, 2) for size in torch.randint(1, 30, (70,)).tolist()]
            assert_close(torch.cat(moved(parts, "tpu")).cpu(), torch.cat(parts))
            counts.append(compiles())
    assert counts[-1] == counts[3]


JOINS = {
    "one view": lambda x, n: torch.stack([x[0]] * n),
    "columns": lambda x, n: torch.stack([x[:, i] for i in range(n)], -1),
    "unequal": lambda x, n: torch.cat([x[: i % 4] for i in range(n)]),
    "uploads": lambda x, n: torch.stack([torch.tensor(i).to(x.device) for i in range(n)]),
}


@pytest.mark.parametrize("name", JOINS)
def test_a_list_whose_length_varies_stops_compiling(name):
    x, counts = torch.randn(4, 40), []
    with poisoned_padding():
        for length in (20, 31, 17, 24, 39, 12, 33, 26, 18, 37):
            got, want = JOINS[name](x.to("tpu"), length), JOINS[name](x, length)
            assert_close(got.cpu(), want, check_stride=True)
            assert got.untyped_storage().nbytes() == want.nbytes
            counts.append(compiles())
    assert counts[-1] == counts[5]


def test_a_varying_list_of_narrow_floats():
    x = torch.randn(40, 3).bfloat16()
    for length in (20, 31, 17, 24, 39):
        got = torch.stack(list(x.to("tpu")[:length]))
        assert_close(got.cpu(), x[:length], rtol=0, atol=0)


def test_gradients_pass_through_a_list_whose_length_varies():
    def program(device):
        parts = [torch.randn(3).to(device).requires_grad_() for _ in range(9)]
        for length in (5, 6, 7, 9):
            torch.stack(parts[:length]).cumsum(0).square().sum().backward()
        return [part.grad for part in parts]

    assert_close(*on_both(program))


def test_a_bad_list_raises_where_lengths_vary():
    for length in (5, 6, 7):
        torch.cat([torch.ones(2, 3, device="tpu")] * length).cpu()
    for odd in (torch.ones(2, 4), torch.ones(0, 4)):
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            torch.cat(moved([torch.ones(2, 3)] * 7 + [odd], "tpu"))


def test_lists_that_grow_alike_in_each_step_stay_in_one_program():
    before = total("launches")
    for _ in range(3):
        features = [torch.ones(2, 1).to("tpu")]
        for _ in range(9):
            features.append(torch.cat(features, 1).sum(1, keepdim=True))
        assert features[-1].tolist() == [[256], [256]]
    assert total("launches") - before == 3
