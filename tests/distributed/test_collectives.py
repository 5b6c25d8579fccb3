import pytest
import torch.distributed as dist

from tests.distributed import collectives
from tests.distributed.ranks import on_threads, results, seconds

SIZES = [3, pytest.param(2, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.slow)]
NAMES = [check.__name__ for check in collectives.CHECKS]


def suite(rank=-1, store=None, size=-1):
    dist.init_process_group(
        "tpu_dist", store=store, rank=rank, world_size=size, timeout=seconds(200)
    )
    names = collectives.run_all()
    dist.destroy_process_group()
    return names


@pytest.mark.parametrize("size", SIZES)
def test_every_collective_between_processes(size, tmp_path):
    assert results(suite, size, TORCH_TPU_CACHE_DIR=tmp_path) == [NAMES] * size


@pytest.mark.parametrize("size", SIZES)
def test_every_collective_by_xla(size):
    assert on_threads(suite, size, size) == [NAMES] * size
