import importlib
import sys

import pytest
import torch

from tests.integrations.support import forget_accelerates_device
from tests.support import PROJECT


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Runs a command line, such as "qwen --size=tiny-moe", here and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(PROJECT)

    def run(command, *arguments):
        name, *flags = command.split()
        monkeypatch.setattr(sys, "argv", [name, *flags, *map(str, arguments)])
        capsys.readouterr()
        with torch.tpu.set_eager_mode("fused"):
            importlib.import_module(f"examples.{name}.train").main()
        return capsys.readouterr().out

    return run


@pytest.fixture(autouse=True)
def no_fallback():
    """A library may catch the error that a fallback raises in tests, so they are counted too."""
    before = torch.tpu.metrics()["fallbacks"]
    yield
    assert torch.tpu.metrics()["fallbacks"] == before


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    forget_accelerates_device()
