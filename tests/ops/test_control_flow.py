"""`cond`, `while_loop`, `scan` and `associative_scan` are control flow inside a program."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import associative_scan, scan
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from tests.support import compiles, dumped_programs, moved, poisoned_padding, to_cpu
from torch_tpu import _C

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
slow = pytest.mark.slow


@pytest.fixture(params=["eager", pytest.param("compiled", marks=slow)])
def prepare(request):
    torch.compiler.reset()
    return torch.compile if request.param == "compiled" else lambda function: function


@contextlib.contextmanager
def no_reads():
    def reads():
        return _C.cut_counts()["a read by the host"]

    before = reads()
    yield
    assert reads() == before


def counter(like):
    return like.new_zeros((), dtype=torch.long)


def branching(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.cumsum(0) * x.mean(), (x,))


def repeating(x, w):
    def body(i, y):
        return i + 1, (y @ w).tanh() + x / y.size(0)

    return torch.while_loop(lambda i, y: i < (x > 0).sum(), body, (counter(x), x.cos()))[1]


def scanning(x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, state.outer(row)

    return scan(step, x.new_zeros(3), x, reverse=True)


def folding(x, w):
    def combine(early, late):
        return early[0] * late[0], early[1] * late[0] + late[1]

    return associative_scan(combine, (x.T.sigmoid(), w @ x.T), 1, True, "generic")


def nesting(x, w):
    def step(state, row):
        halved = torch.while_loop(lambda y: y.abs().max() > 0.3, lambda y: (y / 2,), (state + row,))
        state = torch.cond(row[0] > 0, lambda y: y @ w, lambda y: -y, halved)
        return state, state.sum()

    return scan(step, x.new_ones(3), x)


PROGRAMS = {branching: "case", repeating: "while", scanning: "while", folding: "while"}


def with_gradients(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    results = tree_leaves(function(*inputs))
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)


@pytest.mark.parametrize("program", [*PROGRAMS, pytest.param(nesting, marks=slow)])
def test_values_come_from_one_program(program, prepare):
    inputs = torch.randn(5, 3), torch.randn(3, 3)
    with dumped_programs() as texts:
        on_tpu = moved(inputs, "tpu")
        with no_reads():
            got = prepare(program)(*on_tpu)
        got = to_cpu(got)
    assert_close(got, program(*inputs), **CLOSE)
    assert sum(f"stablehlo.{PROGRAMS.get(program, 'case')}" in text for text in texts) == 1


@slow
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.usefixtures("users_options")
def test_gradients_at_new_lengths_compile_nothing(program, prepare):
    ours, counts, w = prepare(program), [], torch.randn(3, 3) / 2
    with poisoned_padding():
        for length in random.Random(0).sample(range(17, 31), 8):
            inputs = torch.randn(length, 3), w
            on_tpu = moved(inputs, "tpu")
            with no_reads():
                got = with_gradients(ours, *on_tpu)
            assert_close(to_cpu(got), with_gradients(program, *moved(inputs, "cpu")), **CLOSE)
            counts.append(compiles())
    assert counts[-1] == counts[4]


def plain_loop(x, w, rounds):
    for i in range(rounds):
        x = x + (x * w + i).sin() / 50
    return x


def device_loop(x, w, rounds):
    limit = counter(x) + rounds

    def body(i, x):
        return i + 1, x + (x * w + i).sin() / 50

    return torch.while_loop(lambda i, x: i < limit, body, (counter(x), x))[1]


def test_the_gradient_of_a_while_loop_is_one_program_for_any_number_of_rounds():
    inputs, counts = (torch.randn(4), torch.randn(4)), []
    for rounds in (1, 11, 12, 13, 300):
        with no_reads():
            got = with_gradients(lambda x, w, n=rounds: device_loop(x, w, n), *moved(inputs, "tpu"))
        want = with_gradients(lambda x, w, n=rounds: plain_loop(x, w, n), *moved(inputs, "cpu"))
        assert_close(to_cpu(got), want, **CLOSE)
        counts.append(compiles())
    assert counts[-1] == counts[1]


def test_a_loop_of_no_rounds_returns_a_copy():
    x = torch.ones(2, device="tpu", requires_grad=True)
    y = device_loop(x, x * 2, 0)
    y.add_(1).sum().backward()
    assert to_cpu([x.sum(), y.sum(), x.grad.sum()]) == [2, 4, 2]


@slow
def test_second_derivatives_of_loops():
    def twice(function, *inputs):
        inputs = [x.requires_grad_() for x in inputs]
        loss = sum(x.sin().sum() for x in tree_leaves(function(*inputs)))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return to_cpu([first, torch.autograd.grad(sum(x.square().sum() for x in first), inputs)])

    inputs = torch.randn(3, 3), torch.randn(3, 3)
    for ours, theirs in [
        (folding, folding),
        (lambda x, w: device_loop(x * w, w, 3), lambda x, w: plain_loop(x * w, w, 3)),
    ]:
        assert_close(twice(ours, *moved(inputs, "tpu")), twice(theirs, *inputs), **CLOSE)


def test_a_bad_index_raises_only_in_the_branch_that_runs(prepare):
    @prepare
    def pick(looks_up, x, index):
        return torch.cond(looks_up, lambda: x[index], lambda: x[:1] * 2, ())

    x, index = torch.arange(1.0, 4.0).to("tpu"), torch.tensor([7]).to("tpu")
    assert pick(x[0] > 1, x, index).item() == 2
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        pick(x[0] > 0, x, index).item()


@pytest.mark.parametrize("place", ["test", "body", "scan"])
def test_a_loop_reports_its_first_bad_index(place, prepare):
    """Neither `while_loop` would end without it."""

    @prepare
    def walk(x):
        start = counter(x)[None], x[:1].clone()
        if place == "test":
            return torch.while_loop(lambda i, y: x[i].sum() > 0, lambda i, y: (i + 1, -y), start)
        if place == "body":
            return torch.while_loop(lambda i, y: y.sum() > 0, lambda i, y: (i + 1, x[i]), start)
        return scan(lambda i, _: (i + 1, x[i]), start[0], x.repeat(2))

    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        walk(torch.ones(3).to("tpu"))[1].cpu()


def test_each_round_draws_its_own_random_numbers(prepare):
    @prepare
    def draw(x):
        def inner(i, y):
            return i + 1, torch.cat([y[1:], torch.rand_like(y[:1])])

        def step(state, row):
            start = counter(row), row.clone()
            return -state, torch.while_loop(lambda i, y: i < 4, inner, start)[1]

        return scan(step, x.sum(), x)[1]

    def twice():
        torch.manual_seed(1)
        return torch.stack([draw(torch.zeros(5, 4, device="tpu")) for _ in range(2)]).cpu()

    assert twice().unique().numel() == 40
    assert torch.equal(twice(), twice())


calls = []


@torch.library.custom_op("control_flow_tests::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    calls.append(x.device.type)
    return x + 1


noted.register_fake(torch.empty_like)


@slow
@pytest.mark.parametrize(
    "change",
    [
        lambda y: noted(y),
        lambda y: y + y[y > 0].sum(),
        lambda y: y + y.cpu().sum().to(y.device),
        lambda y: y + (y[0] > 0).long().item(),
        lambda y: y + torch.rand(()),
        lambda y: y + torch.tensor([1.0, 2.0], device=y.device),
    ],
    ids=["custom op", "size from data", "the CPU", "item", "the CPU's generator", "a constant"],
)
def test_bodies_that_need_the_host(change, prepare, capsys):
    def program(x):
        x = torch.cond(x.sum() > 0, change, torch.neg, (x,))
        x = scan(lambda y, row: (change(y), row * 2), x, x)[0]
        return torch.while_loop(lambda y: y.sum() < 20, lambda y: (change(y),), (x,))

    def twice(function, device):
        torch.manual_seed(0)
        calls.clear()
        return to_cpu([function(torch.ones(2).to(device)) for _ in range(2)]), len(calls)

    tracing = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(tracing):
        assert_close(twice(prepare(program), "tpu"), twice(program, "cpu"))
    assert "Traceback" not in capsys.readouterr().err


@slow
def test_state_on_the_host_and_branches_of_two_shapes(prepare):
    def program(x):
        start = torch.tensor(0), x
        count, x = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * i + 1), start)
        assert count.is_cpu
        x = torch.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x + i), (0, x))[1]
        return count, torch.cond(x.sum() > 0, lambda x: x[:2] * 2, lambda x: x[:3] * 2, (x,))

    x = torch.rand(4)
    assert_close(to_cpu(prepare(program)(x.to("tpu"))), program(x))


@slow
@torch.no_grad()
def test_a_branch_that_writes_to_its_operand():
    x = torch.ones(2, device="tpu")
    y = torch.cond(x.sum() > 0, lambda x: x.add_(1) * 2, lambda x: x * 3, (x,))
    assert (x.tolist(), y.tolist()) == ([2, 2], [4, 4])


@slow
@pytest.mark.usefixtures("mode", "users_options")
def test_the_passes_reach_into_regions():
    def program(image, kernel, wide, none):
        def convolved(image, wide, none):
            blurred = F.conv2d(F.conv2d(image, kernel, padding=1).relu(), kernel, padding=1)
            return blurred - blurred.mean((0, 2, 3), keepdim=True), wide / 3 / 7 * 0.1, none + 1

        def step(state, _):
            return torch.cond(
                wide[0] > 0, convolved, lambda *all: tuple(-x for x in all), state
            ), ()

        return scan(step, (image, wide, none), image)[0]

    inputs = torch.randn(2, 4, 32, 32), torch.randn(4, 4, 3, 3) / 6, torch.rand(9).double()
    inputs += (torch.ones(0, 2),)
    got, want = to_cpu(program(*moved(inputs, "tpu"))), program(*inputs)
    assert_close(got, want, **CLOSE)
    assert torch.equal(got[1], want[1])


@pytest.mark.parametrize("columns", [2, pytest.param(512, marks=slow)])
@pytest.mark.usefixtures("users_options")
def test_a_narrow_product_in_a_small_loop(columns):
    """The CPU plugin compiles such a loop in a way of its own, which takes no barrier."""

    def program(x, w):
        return scan(lambda n, rows: (n + 1, (rows.T * 2).contiguous() @ w), counter(x), x)[1]

    inputs = torch.randn(3, 4, 2).bfloat16(), torch.randn(4, columns).bfloat16()
    assert_close(program(*moved(inputs, "tpu")).cpu(), program(*inputs))


@slow
def test_autocast_reaches_a_scan_and_its_backward():
    def program(x, w):
        with torch.autocast("tpu"):
            return scan(lambda state, row: (state + 1, row @ w), x.sum(), x)[1]

    inputs = torch.randn(4, 2, 3), torch.randn(3, 3)
    (result,), gradients = to_cpu(with_gradients(program, *moved(inputs, "tpu")))
    assert result.dtype == torch.bfloat16
    assert_close(gradients, with_gradients(torch.matmul, *inputs)[1], rtol=0.05, atol=0.1)


@slow
def test_associative_scan_of_narrow_floats_keeps_growing():
    ones = torch.ones(512, dtype=torch.bfloat16).to("tpu")
    assert associative_scan(torch.add, ones, 0)[-1].item() == 512


def test_associative_scan_in_its_other_uses():
    x = torch.randn(3, 5)
    ours = x.to("tpu")
    assert_close(associative_scan(torch.maximum, ours, -1).cpu(), x.cummax(1).values)
    assert_close(associative_scan(torch.add, ours[:1], 0).cpu(), x[:1])
    assert_close(torch.vmap(lambda x: associative_scan(torch.add, x, 0))(ours).cpu(), x.cumsum(1))
    untraceable = torch.compiler.disable(lambda a, b: a + b)
    assert_close(associative_scan(untraceable, ours, 0, False, "generic").cpu(), x.cumsum(0))
    with pytest.raises(ValueError, match="scan dimension > 0"):
        associative_scan(torch.add, ours[:0], 0)


ENDLESS = """
import os, signal, threading, torch

def endless(x):
    return torch.while_loop(lambda x: x > 0, lambda x: (x.sqrt(),), (x,))[0]

# Once it is compiled, the thread that reads could launch it itself.
endless(torch.tensor(0.0).to("tpu")).item()
result = endless(torch.tensor(1.0).to("tpu"))
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    result.item()
except KeyboardInterrupt:
    print("interrupted")
"""


@slow
def test_an_endless_loop_holds_up_neither_ctrl_c_nor_the_exit(python):
    assert python(ENDLESS).endswith("interrupted\n")


@slow
@pytest.mark.parametrize("program", [branching, repeating, scanning, nesting])
def test_export(program):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return program(x, w)

    text = torch.tpu.export_stablehlo(Model(), (torch.randn(5, 3), torch.randn(3, 3))).text
    assert f"stablehlo.{PROGRAMS.get(program, 'case')}" in text
