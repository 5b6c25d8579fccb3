"""Tapes are divided so that what repeats shares a program."""

import pytest
import torch
from torch import nn

from tests.support import compiles, on_both
from torch_tpu import _C
from torch_tpu._compile import grouping, runner


def train(device, layers, steps=2, **options):
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True) for _ in range(layers))
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3, **options)
    x, target = torch.randn(2, 2, 4, 8).to(device)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - target).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_shared_layers_train_as_on_the_cpu(options):
    torch.testing.assert_close(*on_both(lambda device: train(device, 6, **options)))


def programs_of(work, folder):
    """The text of each program that `work` needs."""
    folder.mkdir(exist_ok=True)
    torch.tpu.synchronize()
    _C.clear_caches()
    _C.set_dump_directory(str(folder))
    try:
        work()
        torch.tpu.synchronize()
    finally:
        _C.set_dump_directory("")
    return [path.read_text() for path in folder.iterdir()]


def test_the_text_to_compile_does_not_grow_with_depth(tmp_path):
    def lines(layers):
        texts = programs_of(lambda: train("tpu", layers, steps=1), tmp_path / str(layers))
        return sum(text.count("\n") for text in texts)

    assert lines(24) < 2 * lines(6)


def with_gradients(sizes, device):
    parameters = [torch.randn(size).to(device).requires_grad_() for size in sizes]
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape).to(device)
    return parameters


@pytest.mark.parametrize("sizes", [range(1, 25), [3, 5] * 40], ids=["unlike", "alike"])
def test_an_optimizers_first_step_compiles_all_that_the_next_ones_need(sizes):
    def steps(device):
        parameters = with_gradients(sizes, device)
        optimizer, counts = torch.optim.AdamW(parameters), []
        for _ in range(3):
            nn.utils.clip_grad_norm_(parameters, 1)
            optimizer.step()
            counts.append(compiles())
        assert counts[0] == counts[2]
        return parameters

    torch.testing.assert_close(*on_both(steps))


def test_an_optimizer_that_overfills_the_tape_runs_short_programs(tmp_path):
    optimizer = torch.optim.AdamW(with_gradients([3] * 2100, "tpu"))
    assert max(text.count("\n") for text in programs_of(optimizer.step, tmp_path)) < 3000


def test_a_list_shares_its_scalars_until_they_differ(tmp_path):
    start = [torch.randn(size) for size in (2, 3, 4)]
    tensors = [tensor.to("tpu") for tensor in start]

    def check(factors):
        products = [product.cpu() for product in torch._foreach_mul(tensors, factors)]
        torch.testing.assert_close(products, list(torch._foreach_mul(start, factors)))

    (text,) = programs_of(lambda: check([0.3] * 3), tmp_path)
    assert "tensor<1xi32>) -> (tensor<2xf32>" in text.splitlines()[0]
    before = compiles()
    check([0.7] * 3)
    assert compiles() == before
    for factors in ([0.7, 0.7, 0.2], [0.7, 0.2, 0.7], [0.1, 0.2, 0.3], [0.4] * 3):
        check(factors)
    assert compiles() == before + 1


def test_a_compiled_graph_is_not_compiled_again_with_the_ops_around_it(tmp_path):
    def deep(x):
        for _ in range(100):
            x = torch.softmax(x, 0) * 2
        return x

    compiled, start = torch.compile(deep, backend="tpu"), torch.randn(4)

    def run(length):
        x = start.to("tpu") + torch.zeros(length, device="tpu").sum()
        torch.testing.assert_close(compiled(x).cpu(), deep(start))

    run(2)
    before = compiles()
    _C.set_dump_directory(str(tmp_path))
    try:
        run(3)
    finally:
        _C.set_dump_directory("")
    assert compiles() == before + 1
    assert "exponential" not in next(tmp_path.iterdir()).read_text()


def test_a_compiled_graph_past_the_size_limit_is_divided(monkeypatch):
    def deep(x):
        for step in range(12):
            x = (x + step).softmax(0)
        return x

    captured, capture = [], runner.capture
    monkeypatch.setattr(grouping, "MOST_NODES", 10)
    monkeypatch.setattr(runner, "capture", lambda *given: captured.append(1) or capture(*given))
    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(deep, backend="tpu")(x.to("tpu")).cpu(), deep(x))
    assert len(captured) == 3
