"""Numbers a job's attempts, so that each keeps its keys apart.

torchrun's Store outlives a restart, and Gloo would dial the addresses of the dead. No rank can
count the attempts by itself: it may have died before it counted one, and each of torchrun's hosts
has its own count of restarts. So rank 0 opens an attempt, and closes it once all have joined.
"""

import datetime
import sys
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

_LATEST = "attempts"
_USUAL_SECONDS = 30


def agree(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> int:
    """The number of this attempt. It waits for all ranks."""
    return _lead(store, size, timeout) if rank == 0 else _follow(store, rank, size, timeout)


def _lead(store: dist.Store, size: int, timeout: datetime.timedelta) -> int:
    number = store.add(_LATEST, 1)
    keys = [f"{number}/joined/{rank}" for rank in range(1, size)]
    for _ in _polls(timeout, lambda: _absent(store, number, size)):
        if not keys or store.check(keys):
            break
    store.set(f"{number}/closed", "")
    return number


def _follow(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> int:
    seen, joined = 0, False

    def awaited() -> list[int]:
        return _absent(store, seen, size) if joined else [0]

    for _ in _polls(timeout, awaited):
        # Read first, since rank 0 may close one attempt and open the next at any time.
        latest = store.add(_LATEST, 0)
        if joined and store.check([f"{seen}/closed"]):
            break
        if latest != seen:
            # An attempt that was closed without this rank is an old one. An old one that is still
            # open stays so, since its rank 0 is dead.
            seen, joined = latest, not store.check([f"{latest}/closed"])
            store.set(f"{seen}/joined/{rank}", "")
    return seen


def _absent(store: dist.Store, number: int, size: int) -> list[int]:
    """If all the others have joined and it is still open, rank 0 has gone."""
    return [rank for rank in range(1, size) if not store.check([f"{number}/joined/{rank}"])] or [0]


def _polls(timeout: datetime.timedelta, absent: Callable[[], list[int]]) -> Iterator[None]:
    """Yields ever more rarely, and raises when the time is up."""

    def names() -> str:
        return ", ".join(f"rank {rank}" for rank in absent())

    start, seconds, has_told = time.monotonic(), timeout.total_seconds(), False
    yield
    while (waited := time.monotonic() - start) < seconds:
        if waited > min(_USUAL_SECONDS, seconds / 2) and not has_told:
            print(f"tpu_dist: init_process_group is waiting for {names()}", file=sys.stderr)
            has_told = True
        time.sleep(min(0.001 + waited / 8, 0.5))
        yield
    raise dist.DistStoreError(
        f"tpu_dist: init_process_group timed out after {seconds:.1f} s. Did not arrive: {names()}."
    )
