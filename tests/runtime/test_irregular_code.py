"""Code whose steps keep differing stops compiling, and long loops compile only their body."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support import compiles, dumped_programs, on_both, total

pytestmark = pytest.mark.filterwarnings("ignore:XLA has compiled")


def instructions(texts):
    return sum(text.count("\n") for text in texts)


def compiled_by(work):
    with dumped_programs() as texts:
        work()
    return texts


def rows_in_place(x):
    for row in range(1, len(x)):
        x[row] = 0.5 * x[row - 1] + x[row]
    return x


def returns(x):
    running, kept = torch.zeros_like(x[0]), []
    for row in range(len(x)):
        running = x[row] + 0.9 * running
        kept.append(running)
    return kept[len(x) // 2] + kept[-1]


def chain(x):
    y = x[0]
    for _ in range(4 * len(x)):
        y = (0.9 * y + 0.1).tanh()
    return y


def diffusion(x):
    y = x[0]
    for _ in range(len(x)):
        y = 0.5 * y + 0.25 * (y.roll(1) + y.roll(-1))
    return y


@pytest.mark.parametrize("loop", [rows_in_place, returns, chain, diffusion])
def test_a_longer_loop_compiles_no_more(loop):
    def texts(rounds):
        x = torch.randn(rounds, 16)
        return compiled_by(lambda: assert_close(loop(x.to("tpu")).cpu(), loop(x.clone())))

    short, long = texts(200), texts(1500)
    assert len(short) <= 6
    assert len(long) <= 8
    assert instructions(long) < 2 * instructions(short)


def test_a_branch_at_the_start_leaves_the_model_alone():
    model = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True).to("tpu")

    def steps(cases):
        for case in cases:
            x = torch.randn(4, 8, 32).to("tpu")
            x = x.flip(1) if case & 1 else x
            x = 0.7 * x + 0.3 * x.flip(0) if case & 2 else x
            x = x * 1.1 if case & 4 else x
            model.zero_grad()
            model(x).square().mean().backward()
            model.linear1.weight.grad.sum().item()

    once = instructions(compiled_by(lambda: steps([0])))
    assert instructions(compiled_by(lambda: steps(range(8)))) < 1.3 * once
    # Only a second branch shows where the model starts.
    assert instructions(compiled_by(lambda: steps(range(7, -1, -1)))) < 2.3 * once


def test_the_same_ops_may_come_from_other_calls():
    xs, y = [torch.randn(3).to("tpu") for _ in range(60)], torch.randn(4).to("tpu")
    one_by_one = lambda xs: [x.exp() for x in xs]  # noqa: E731
    for exp, last in ((one_by_one, y.sin), (one_by_one, y.cos), (torch._foreach_exp, y.cos)):
        results = exp(xs), last()
        torch.tpu.synchronize()
    assert_close(results[0][-1].cpu(), xs[-1].cpu().exp())


def test_steps_at_new_sizes_are_not_taken_for_irregular_ones(exact_sizes):
    fixed = torch.randn(5).to("tpu")
    for size in range(2, 8):
        before = total("launches")
        (applied(OPS * 3, fixed)[0] + torch.ones(size).to("tpu")).cpu()
        assert total("launches") - before == 1


def assert_settles(program, warm_up, most=1):
    counts = []

    def results(device):
        found = []
        for result in program(device):
            found.append(result.cpu())
            counts.append(compiles())
        return found

    got, want = on_both(results)
    assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert counts[len(got) - 1] - counts[warm_up - 1] <= most


def test_backward_through_a_varying_number_of_rounds():
    def program(device):
        field = nn.Linear(2, 2).to(device)
        for rounds in (6, 7, 8, 5, 9, 11, 10, 12, 4):
            y = torch.randn(20, 2).to(device)
            for _ in range(rounds):
                y = y + 0.1 * field(y).tanh()
                assert y.isfinite().all()
            field.zero_grad()
            y.abs().mean().backward()
            yield field.weight.grad

    assert_settles(program, warm_up=4)


def test_a_branch_for_each_beam():
    from transformers import WhisperTimeStampLogitsProcessor

    config = SimpleNamespace(no_timestamps_token_id=49, eos_token_id=40, bos_token_id=40)

    def program(device):
        rules, draw = WhisperTimeStampLogitsProcessor(config, begin_index=1), random.Random(0)
        for _ in range(12):
            tokens = torch.tensor([[1, *draw.choices((3, 3, 55), k=3)] for _ in range(5)])
            yield rules(tokens.to(device), torch.randn(5, 64).to(device)).argmax(-1)

    assert_settles(program, warm_up=7)


OPS = (
    torch.sin,
    torch.tanh,
    lambda x: 0.5 * x,
    lambda x: x + 0.25,
    lambda x: x.flip(0),
    lambda x: x.softmax(0),
    lambda x: x.clamp(-0.9, 0.9),
    lambda x: x.cumsum(0).cos(),
)


def applied(ops, x):
    for op in ops:
        x = op(x)
    return x


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_slice_that_moves_in_steps_that_never_repeat(trains):
    def program(device):
        draw = random.Random(0)
        for start in draw.sample(range(2, 126), 40):
            x = torch.randn(128, 3).to(device).requires_grad_(trains)
            y = applied(draw.choices(OPS[:4], k=6), x)
            y = torch.cat([y[:start], applied(draw.choices(OPS[:4], k=4), y[start:])])
            yield torch.autograd.grad(y.square().sum(), x)[0] if trains else y

    assert_settles(program, warm_up=20, most=3)


def test_a_step_that_turns_regular_is_one_program_again():
    draw, x = random.Random(0), torch.randn(5)
    for _ in range(6):
        ops = draw.choices(OPS, k=30)
        before = total("launches")
        assert_close(applied(ops, x.to("tpu")).cpu(), applied(ops, x))
    assert total("launches") - before >= 30
    for _ in range(3):
        before = total("launches")
        assert_close(applied(ops, x.to("tpu")).cpu(), applied(ops, x))
    assert total("launches") - before == 1


def test_steps_that_come_at_equal_intervals_by_chance_stay_in_pieces():
    draw, x = random.Random(0), torch.randn(5).to("tpu")

    def launches(ops):
        before = total("launches")
        applied(ops, x).cpu()
        return total("launches") - before

    steps = [draw.choices(OPS, k=30) for _ in range(14)]
    for ops in steps + draw.choices(steps[6:], k=300):
        launches(ops)
    assert sum(launches(ops) == 1 for ops in steps[6:]) <= 4


def test_pieces_that_keep_following_each_other_are_joined():
    draw, x = random.Random(0), torch.randn(1 << 18).to("tpu")
    blocks = [[OPS[i], OPS[2], OPS[3], OPS[i + 1]] * 2 for i in (0, 3)]

    def launches():
        before = total("launches")
        applied([op for block in draw.choices(blocks, k=8) for op in block], x)[0].item()
        return total("launches") - before

    counts = [launches() for _ in range(30)]
    assert max(counts[:8]) > 60
    assert max(counts[-8:]) < 48


def drawn_block(draw, depth):
    """A function of a tensor and a source of choices."""
    kind = draw.choice(("chain", "loop", "branch", "rows") if depth > 0 else ("chain",))
    if kind == "chain":
        ops = draw.choices(OPS, k=draw.randint(1, 12))
        return lambda x, _: applied(ops, x)
    first, second = drawn_block(draw, depth - 1), drawn_block(draw, depth - 1)
    most = draw.choice((3, 40))

    def loop(x, choices):
        for _ in range(choices.randint(1, most)):
            x = 0.5 * (x + first(x, choices))
        return second(x, choices)

    def rows(x, choices):
        x = x.clone()
        for row in range(3):
            x[row] = choices.choice((first, second))(x, choices)[row]
        return x

    def branch(x, choices):
        return choices.choice((first, second))(x, choices)

    return {"loop": loop, "rows": rows, "branch": branch}[kind]


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))]
)
def test_a_drawn_program_compiles_in_proportion_to_its_source(seed):
    """Its source has at most 100 ops, and a run of it thousands."""
    draw = random.Random(seed)
    blocks = [drawn_block(draw, 2), drawn_block(draw, 2)]

    def steps(device):
        choices, results = random.Random(seed), []
        for _ in range(20):
            x = torch.randn(4, 8).to(device)
            for block in blocks:
                x = block(x, choices)
            results.append(x.cpu())
        return results

    with dumped_programs() as texts:
        assert_close(*on_both(steps), rtol=1e-3, atol=1e-4)
    assert instructions(texts) < 6000


@pytest.mark.slow
def test_a_program_past_the_size_limit_is_divided():
    # No two ops are alike, so nothing repeats.
    xs = [torch.randn(size) for size in range(2, 400)]

    def work():
        with torch.tpu.set_dynamic_shapes(False):
            got = [x.to("tpu").bernoulli_(0.5).sum() for x in xs]
        torch.tpu.synchronize()
        assert all(0 <= count.item() <= len(x) for count, x in zip(got, xs, strict=True))

    texts = compiled_by(work)
    assert instructions(texts) > 40_000
    assert max(text.count("\n") for text in texts) < 25_000
