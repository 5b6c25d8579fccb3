"""PyTorch's warnings and its deterministic mode, against the CPU."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.support import deterministic, fused_and_strict


@pytest.fixture(autouse=True)
def even_those_given_once():
    torch.set_warn_always(True)
    yield
    torch.set_warn_always(False)


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*args)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def positions(x):
    return torch.zeros(x.shape, dtype=torch.long, device=x.device)


# Each takes a 2 x 2 matrix, and comes with words from its warning.
WARNS = {
    "std": (lambda x: x[:, :1].std(1), "std(): degrees of freedom"),
    "var of nothing": (lambda x: x[:0].var(1), "var(): degrees of freedom"),
    "var_mean": (lambda x: torch.var_mean(x, correction=4), "var_mean(): degrees of freedom"),
    "std_mean": (lambda x: torch.std_mean(x[0, 0]), "std_mean(): degrees of freedom"),
    "uint8 index": (lambda x: x[x.byte()], "uint8"),
    "uint8 index in a write": (lambda x: x.index_put((x.byte(),), x[0]), "uint8"),
    "uint8 condition": (lambda x: torch.where(x.byte(), x, x), "uint8 condition"),
    "resized out": (lambda x: torch.neg(x, out=x.new_empty(3)), "was resized"),
    "inexact integers": (lambda x: x.random_(0, 2**30), "to - 1 is out of bounds"),
    "scatter": (lambda x: x.scatter(0, positions(x), x, reduce="add"), "reduce argument"),
    "index_reduce": (lambda x: x.index_reduce(0, positions(x)[0], x, "prod"), "in beta"),
    "cholesky": (torch.cholesky, "torch.cholesky is deprecated"),
    "triangular_solve": (lambda x: torch.triangular_solve(x, x), "triangular_solve is deprecated"),
    "expanded": (lambda x: x[0].expand(2, 2).masked_fill_(x > 0, 1), "expanded tensors"),
}
SILENT = {
    "std": lambda x: (x.std(1), x.std(correction=3), x[:, :1].var(1, correction=0)),
    "integers": lambda x: x.random_(-(2**24), 2**24 + 1),
    "eye": lambda x: torch.eye(3, out=x),
    "linspace": lambda x: torch.linspace(0, 1, 5, out=x),
    "randperm": lambda x: torch.randperm(5, out=x),
    "bernoulli": lambda x: torch.bernoulli(x, out=x.new_empty(3)),
    "scatter": lambda x: x.scatter(0, positions(x), 2, reduce="add"),
}
RACES = {
    "put": lambda x: x.put(positions(x), x),
    "put_": lambda x: x.clone().put_(positions(x), x),
    "max_unpool1d": lambda x: F.max_unpool1d(x, positions(x), 2),
    "max_unpool2d": lambda x: F.max_unpool2d(x[None], positions(x)[None], 2),
    "max_unpool3d": lambda x: F.max_unpool3d(x[None, None], positions(x)[None, None], 2),
}


@pytest.mark.parametrize("name", WARNS)
@fused_and_strict
def test_each_call_warns_as_on_the_cpu(name):
    function, words = WARNS[name]
    for device in ("cpu", "tpu", "tpu"):
        assert words in "".join(warnings_of(function, torch.eye(2).to(device))), device


@pytest.mark.parametrize("name", SILENT)
def test_no_warning_where_the_cpu_gives_none(name):
    for device in ("cpu", "tpu"):
        assert warnings_of(SILENT[name], torch.eye(2).to(device)) == [], device


@pytest.mark.parametrize("name", RACES)
@fused_and_strict
def test_deterministic_mode_refuses_racing_writes(name):
    for device in ("cpu", "tpu", "tpu"):
        x = torch.eye(2).to(device)
        assert warnings_of(RACES[name], x) == []
        with deterministic(), pytest.raises(RuntimeError, match="deterministic implementation"):
            RACES[name](x)
        with deterministic(warn_only=True):
            (warning,) = warnings_of(RACES[name], x)
        assert "deterministic implementation" in warning


def test_deterministic_mode_allows_a_put_that_adds():
    x = torch.eye(2).to("tpu")
    with deterministic():
        assert x.put(positions(x), x, accumulate=True)[0, 0].item() == 3


def test_a_compiled_graph_warns_and_refuses_at_each_call():
    x = torch.eye(2).to("tpu")
    spread, put = torch.compile(WARNS["std"][0]), torch.compile(RACES["put"])
    for _ in range(2):
        assert "degrees of freedom" in "".join(warnings_of(spread, x))
        with deterministic(), pytest.raises(RuntimeError, match="deterministic implementation"):
            put(x)
