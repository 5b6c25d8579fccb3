"""Ordinary loops stop compiling, and run in bounded memory."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import compiles, resident_mib, to_cpu

TOL = {"rtol": 1e-4, "atol": 1e-4}
in_fused = pytest.mark.parametrize("device", ["fused"], indirect=True)


@pytest.fixture
def loop(device):
    """Drains the generator `program(dev)` on both devices, reading each step's output.

    Returns the device's outputs, the CPU's, and the compiles after `warmup` steps.
    """

    def run(program, warmup):
        torch.manual_seed(0)
        want = [to_cpu(out) for out in program(torch.device("cpu"))]
        torch.manual_seed(0)
        steps = program(device)
        got = [to_cpu(next(steps)) for _ in range(warmup)]
        before = compiles()
        got += [to_cpu(out) for out in steps]
        return got, want, compiles() - before

    return run


def log_bound(n):
    """Compiles allowed for sizes 1..n: 16 a doubling (8 ops, 2 size classes)."""
    return 16 * math.ceil(math.log2(n))


@in_fused
def test_sentences_of_every_length(loop):
    """Encoding unpadded sentences of 256 lengths compiles O(log n) times.

    pytorch/xla#1509
    """

    def program(dev):
        table, weight = torch.randn(50, 8).to(dev), torch.randn(3, 8).to(dev)
        for length in (torch.randperm(256) + 1).tolist():
            tokens = torch.randint(50, (length,)).to(dev)
            yield F.linear(F.embedding(tokens, table).tanh().mean(0), weight)

    got, want, new = loop(program, warmup=0)
    assert_close(got, want, **TOL)
    assert new <= log_bound(256)


@in_fused
def test_kv_cache_grown_with_cat(loop):
    """Decoding with a KV cache that grows by cat compiles O(log n) times.

    huggingface/transformers#18661
    """

    def program(dev):
        keys, values = torch.empty(0, 8, device=dev), torch.empty(0, 8, device=dev)
        for _ in range(256):
            q, k, v = (torch.randn(1, 8).to(dev) for _ in range(3))
            keys, values = torch.cat([keys, k]), torch.cat([values, v])
            yield (q @ keys.T).softmax(-1) @ values

    got, want, new = loop(program, warmup=0)
    assert_close(got, want, **TOL)
    assert new <= log_bound(256)


def test_assigning_through_a_changing_mask(loop):
    """x[mask] = scalar compiles once, however many entries each mask selects.

    pytorch/xla#4248
    """

    def program(dev):
        for count in [5, 9, 2, *range(41)]:
            x = torch.randn(40).to(dev)
            mask = (torch.randperm(40) < count).to(dev)
            x[mask] = -7.0
            yield x

    got, want, new = loop(program, warmup=3)
    assert_close(got, want, rtol=0, atol=0)
    assert [int((x == -7).sum()) for x in got[3:]] == list(range(41))
    assert new == 0


def test_learning_rate_changes_every_step(loop):
    """A per-step schedule, even one that hits exactly 1 and 0, adds no compile.

    pytorch/xla#3604
    """
    rates = [0.3, 0.4, 0.55, 0.7, 0.85, 1.0, 0.6, 0.25, 0.01, 0.0, 0.02, 0.05]

    def program(dev):
        model = nn.Linear(4, 2).to(dev)
        opt = torch.optim.SGD(model.parameters(), lr=1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, [*rates, 0.0].__getitem__)
        for _ in rates:
            opt.zero_grad()
            model(torch.randn(16, 4).to(dev)).square().mean().backward()
            opt.step()
            schedule.step()
            yield model.weight, model.bias

    got, want, new = loop(program, warmup=3)
    assert_close(got, want, **TOL)
    assert new == 0


def test_adamw_step_count(loop):
    """Stock foreach AdamW stops compiling although its step count keeps rising.

    tenstorrent/tt-blacksmith#533
    """

    def program(dev):
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).to(dev)
        opt = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)
        for _ in range(20):
            x, y = torch.randn(8, 5).to(dev), torch.randn(8, 1).to(dev)
            opt.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            opt.step()
            yield loss, *model.parameters()

    got, want, new = loop(program, warmup=3)
    assert_close(got, want, **TOL)
    assert new == 0


def test_writing_the_next_column(loop):
    """A decoder that reads column t-1 and writes column t compiles no new program per t.

    pytorch/xla#2757
    """

    def program(dev):
        tokens = torch.zeros(3, 40, dtype=torch.long, device=dev)
        tokens[:, 0] = torch.tensor([1, 2, 3], device=dev)
        for t in range(1, 40):
            tokens[:, t] = (tokens[:, t - 1] * 5 + 3) % 97
            yield tokens

    got, want, new = loop(program, warmup=3)
    assert_close(got, want)
    assert got[-1][0, :4].tolist() == [1, 8, 43, 24]
    assert new == 0


def test_gradient_accumulation_without_a_read(device):
    """Accumulating 600 micro-batches of 1 MiB with no read or marker keeps memory flat.

    pytorch/xla#3593
    """
    weight = torch.ones(512, device=device, requires_grad=True)

    def micro_batch(step):
        batch = torch.full((512, 512), float(step % 4)).to(device)
        (batch * weight).mean(0).sum().backward()

    for step in range(20):
        micro_batch(step)
    torch.tpu.synchronize()
    start = peak = resident_mib()
    for step in range(600):
        micro_batch(step)
        peak = max(peak, resident_mib())
    assert weight.grad.tolist() == [930.0] * 512
    assert max(peak, resident_mib()) - start < 256


def test_a_fused_optimizer_stops_compiling():
    weight = nn.Parameter(torch.ones(3, 11, device="tpu"))
    optimizer = torch.optim.AdamW([weight], fused=True)
    for step in range(8):
        if step == 3:
            before = compiles()
        optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
        optimizer.zero_grad()
        weight.square().sum().backward()
        optimizer.step()
    assert compiles() == before
