"""However many sizes vary, and in whatever code, their bounds soon stop taking programs."""

import random
import re
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support import compiles, dumped_programs, poisoned_padding, to_cpu, total
from torch_tpu import _C


@pytest.fixture(autouse=True)
def cold():
    _C.clear_caches()
    with poisoned_padding():
        yield


def programs_by_step(steps):
    """Checks all that the generator `steps(device)` yields against the CPU."""
    torch.manual_seed(0)
    expected = [to_cpu(results) for results in steps("cpu")]
    torch.manual_seed(0)
    counts = [compiles()]
    for results, want in zip(steps("tpu"), expected, strict=True):
        assert_close(to_cpu(results), want, rtol=1e-4, atol=1e-4)
        counts.append(compiles())
    return [after - before for before, after in pairwise(counts)]


def shapes_in(texts):
    found = re.findall(r"tensor<((?:\d+x)+)", "".join(texts))
    return {tuple(map(int, dims.split("x")[:-1])) for dims in found}


def test_sizes_that_are_equal_by_chance_keep_their_own_bounds():
    def steps(device):
        for rows, columns in [(3, 900), (5, 1000), (7, 7), (6, 8), (8, 950), (4, 4)]:
            yield (
                (torch.randn(rows, columns, 1).to(device) * torch.ones(64, device=device))
                .flatten(0, 1)
                .tanh()
                .mean(0)
            )

    assert programs_by_step(steps) == [1, 1, 0, 0, 0, 0]


def test_a_smaller_program_is_made_once_it_would_have_repaid_its_compile():
    weight, counts = torch.ones(1024, 1024).to("tpu"), [compiles()]
    for rows in [500, 510] + [60, 70] * 8:
        assert (torch.ones(rows, 1024, device="tpu") @ weight).amax().item() == 1024
        counts.append(compiles())
    assert counts[2] == counts[6] == counts[-1] - 1


@pytest.mark.slow
def test_sizes_that_trade_off_are_not_both_at_their_peaks():
    with dumped_programs() as texts:
        for batch, length in [(2, 512), (500, 2), (3, 340), (256, 4), (2, 500)]:
            x = torch.ones(batch, length, 1).to("tpu") * torch.ones(2048, device="tpu")
            assert x.amax().item() == 1
    assert max(shape[0] * shape[1] for shape in shapes_in(texts) if len(shape) == 3) <= 4096


@pytest.mark.slow
def test_batch_length_and_the_start_of_a_slice_settle():
    def steps(device):
        draw, table = random.Random(2), nn.Embedding(30, 8).to(device)
        for _ in range(100):
            batch, length = draw.randint(2, 12), draw.randint(3, 300)
            x = table(torch.randint(30, (batch, length)).to(device))
            x = x[:, draw.randrange(length - 1) :].softmax(1) if draw.random() < 0.5 else x.tanh()
            table.zero_grad()
            x.square().mean().backward()
            yield table.weight.grad

    assert sum(programs_by_step(steps)[50:]) <= 2


def test_a_graph_network_settles():
    def steps(device):
        draw, layer = random.Random(0), nn.Linear(8, 8).to(device)
        for _ in range(40):
            graphs, nodes, edges = draw.randint(2, 9), draw.randint(40, 400), draw.randint(90, 2000)
            x = layer(torch.randn(nodes, 8).to(device))
            source, target = (torch.randint(nodes, (edges,)).to(device) for _ in range(2))
            x = x.index_add(0, target, x[source]).tanh()
            owners = torch.randint(graphs, (nodes,)).to(device)
            layer.zero_grad()
            x.new_zeros(graphs, 8).index_add(0, owners, x / nodes).square().mean().backward()
            yield layer.weight.grad

    counts = programs_by_step(steps)
    assert sum(counts) <= 6 and sum(counts[20:]) == 0


@pytest.mark.parametrize("fewest", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_a_count_of_targets_for_each_image_settles(fewest):
    def steps(device):
        draw, head = random.Random(1), nn.Linear(5, 4).to(device)
        for _ in range(50):
            counts = [draw.randint(fewest, 11) for _ in range(4)]
            boxes = [torch.rand(count, 4).to(device) for count in counts]
            guesses = head(torch.randn(4, 12, 5).to(device))
            distances = torch.cdist(guesses.detach().flatten(0, 1), torch.cat(boxes), p=1).cpu()
            images = torch.arange(4).repeat_interleave(torch.tensor(counts))
            queries = torch.cat([torch.randperm(12)[:count] for count in counts])
            matched = torch.cat([each[torch.randperm(len(each))] for each in boxes])
            head.zero_grad()
            F.l1_loss(guesses[images, queries], matched).backward()
            yield distances.to(device), head.weight.grad

    assert sum(programs_by_step(steps)[25:]) <= (1 if fewest else 5)


def test_new_code_starts_from_the_sizes_that_vary_elsewhere():
    def steps(device):
        for finish in (torch.sum, torch.mean, torch.amax):
            for length in (30, 41, 37, 22):
                yield finish(torch.randn(3, length, 5).to(device).exp()[:, 1:], 1)

    assert programs_by_step(steps)[4:] == [1, 0, 0, 0] * 2


def test_code_that_never_comes_again_learns_what_varies():
    x = torch.ones(3, 1, 5)
    for rounds, length in enumerate((30, 41, 37, 22), 1):
        y = x.repeat(1, length, 1).to("tpu")
        for _ in range(rounds):
            y = y * 2
        assert y.sum().item() == 15 * length * 2**rounds
    assert "padded to these bounds" in re.findall("why: .*", torch.tpu.explain())[-1]


def test_weights_of_different_sizes_are_no_family():
    model = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 11), nn.Linear(11, 7)).to("tpu")
    with dumped_programs() as texts:
        for _ in range(2):
            model.zero_grad()
            model(torch.ones(5, 3).to("tpu")).sum().backward()
            for weight in model.parameters():
                assert (weight.grad * weight.detach()).sum().isfinite().item()
    assert {size for shape in shapes_in(texts) for size in shape} <= {1, 2, 3, 5, 6, 7, 11}


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_mark_stays_on_its_dimension(dim, order):
    x = torch.randn(6, 6, 6).permute(order)
    layer = nn.Linear(6, 6).requires_grad_(False)
    want = layer(x).tanh().sum()
    with dumped_programs() as texts:
        torch.tpu.mark_dynamic(x := x.to("tpu"), dim, max=50)
        assert_close(layer.to("tpu")(x).tanh().sum().cpu(), want)
    assert max(torch.Size(shape).numel() for shape in shapes_in(texts)) <= 50 * 6 * 6 * 2


def test_a_mark_holds_for_a_size_that_is_split():
    def steps(device):
        for length in (24, 40, 600, 1600, 8):
            x = torch.randn(length).to(device)
            if device == "tpu":
                torch.tpu.mark_dynamic(x, 0, max=1600)
            yield x.view(-1, 4).amax(1).sum()

    with dumped_programs() as texts:
        programs_by_step(steps)
    assert all("%in0: tensor<1600xf32>" in text for text in texts)


def test_a_dimension_that_is_only_sometimes_broadcast():
    def steps(device):
        for rows, length in [(1, 5), (6, 6), (1, 9), (7, 7), (1, 4), (8, 8), (3, 3)]:
            yield torch.randn(rows, 1).to(device) + torch.randn(length, 3).to(device)

    assert programs_by_step(steps)[-2:] == [0, 0]


def test_uploads_from_long_ago_need_no_program_each():
    data = [torch.randn(length, 1024) for length in range(70, 86)]
    on_device = [x.to("tpu") for x in data]
    counts = programs_by_step(lambda to: (x.amax(0) for x in (on_device if to == "tpu" else data)))
    assert sum(counts[8:]) == 0
    fetched = total("bytes_from_device")
    assert_close(on_device[-1].amax(0).cpu(), data[-1].amax(0))
    assert total("bytes_from_device") - fetched == 4096


def test_a_model_whose_first_step_reads_between_its_layers_is_not_padded():
    widths = [3, 5, 7, 9, 11, 13]
    layers = [
        nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b)).to("tpu") for a, b in pairwise(widths)
    ]
    x = torch.randn(2, 3).to("tpu")
    with dumped_programs() as texts:
        for depth, layer in enumerate(layers):
            x = layer(x)
            for _ in range(depth):
                x = x.sin()
            x.cpu()
    assert len(texts) == len(layers)
    assert all(f"tensor<2x{width}xf32>" in "".join(texts) for width in widths)
    assert "128" not in "".join(text.partition("\n")[0] for text in texts)
