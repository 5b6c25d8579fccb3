"""Ranks agree on the number of an attempt, whatever earlier ones have left in the Store."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.distributed.ranks import seconds
from torch_tpu._distributed import attempts

SIZE = 3


def numbers(store, ranks, timeout=60, rounds=1):
    """What each of these ranks gets. They come in this order."""

    def join(rank):
        time.sleep(ranks.index(rank) * 0.002)
        return [attempts.agree(store, rank, SIZE, seconds(timeout)) for _ in range(rounds)]

    with ThreadPoolExecutor(SIZE) as pool:
        return list(pool.map(join, ranks))


@pytest.mark.parametrize("survivors", [(0,), (1,), (0, 1), (1, 2)])
def test_ranks_meet_after_an_attempt_that_only_some_reached(survivors):
    store, used = dist.HashStore(), []
    for order in itertools.permutations(range(SIZE)):
        with contextlib.suppress(dist.DistStoreError):
            numbers(store, survivors, timeout=0.01)
        first, *others = numbers(store, order, rounds=2)
        assert others == [first] * (SIZE - 1)
        used += first
    assert len(set(used)) == len(used)


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(dist.DistStoreError, match=r"timed out .* Did not arrive: .*rank 2\."):
        numbers(dist.HashStore(), (0, 1), timeout=0.05)
