"""Tapes are divided so that what repeats shares a program."""

import pytest
import torch
from torch import nn

from tests.support import compiles, on_both
from torch_tpu import _C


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


def test_the_text_to_compile_does_not_grow_with_depth(tmp_path):
    def lines(layers):
        folder = tmp_path / str(layers)
        folder.mkdir()
        _C.clear_programs()
        _C.set_dump_directory(str(folder))
        try:
            train("tpu", layers, steps=1)
            torch.tpu.synchronize()
        finally:
            _C.set_dump_directory("")
        return sum(path.read_text().count("\n") for path in folder.iterdir())

    assert lines(24) < 2 * lines(6)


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
