"""A process for each chip. `TORCH_TPU_PLATFORM=tpu make test` gives these tests real ones."""

import pytest
import torch

from tests.distributed import test_collectives, test_strategies
from tests.distributed.ranks import alone, results
from tests.distributed.test_strategies import COMPILED, EAGER, FUSED

pytestmark = pytest.mark.slow


def count_chips():
    return torch.tpu.device_count()


@pytest.fixture
def on_chips(request, tmp_path):
    """What a program returns on each of two or four ranks."""
    platform = request.config.getoption("--ranks-on")
    variables = {"TORCH_TPU_PLATFORM": platform, "TORCH_TPU_CACHE_DIR": tmp_path}
    if (chips := alone(count_chips, **variables)) < 2:
        pytest.skip(f"{platform} has one chip")
    size = 4 if chips >= 4 else 2
    return lambda program, *arguments: results(program, size, *arguments, **variables)


def test_every_collective(on_chips):
    by_rank = on_chips(test_collectives.suite)
    assert by_rank == [test_collectives.NAMES] * len(by_rank)


@pytest.mark.parametrize("cases", [EAGER, COMPILED, FUSED], ids=["eager", "compiled", "spmd_safe"])
def test_strategies_match_one_cpu_process(on_chips, cases):
    test_strategies.assert_all_match(cases, on_chips(test_strategies.run_all, cases))
