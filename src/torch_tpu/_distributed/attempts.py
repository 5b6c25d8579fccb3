"""Numbers a job's attempts, so that each keeps its keys apart.

torchrun's Store outlives a restart, and Gloo would dial the addresses of the dead. No rank can
count the attempts by itself: it may have died before it counted one, and each of torchrun's hosts
has its own count of restarts. So rank 0 opens an attempt, and closes it once all have joined.
"""

import datetime
import time
from collections.abc import Iterator

import torch.distributed as dist

_LATEST = "attempts"


def agree(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> int:
    """The number of this attempt. It waits for all ranks."""
    return _lead(store, size, timeout) if rank == 0 else _follow(store, rank, timeout)


def _lead(store: dist.Store, size: int, timeout: datetime.timedelta) -> int:
    number = store.add(_LATEST, 1)
    keys = {rank: f"{number}/joined/{rank}" for rank in range(1, size)}
    for _ in _polls(timeout):
        if not keys or store.check(list(keys.values())):
            store.set(f"{number}/closed", "")
            return number
    absent = ", ".join(f"rank {rank}" for rank, key in keys.items() if not store.check([key]))
    raise _timed_out(timeout, f"Did not arrive: {absent}")


def _follow(store: dist.Store, rank: int, timeout: datetime.timedelta) -> int:
    seen, joined = 0, False
    for _ in _polls(timeout):
        # Read first, since rank 0 may close one attempt and open the next at any time.
        latest = store.add(_LATEST, 0)
        if joined and store.check([f"{seen}/closed"]):
            return seen
        if latest != seen:
            # An attempt that was closed without this rank is an old one. An old one that is still
            # open stays so, since its rank 0 is dead.
            seen, joined = latest, not store.check([f"{latest}/closed"])
            store.set(f"{seen}/joined/{rank}", "")
    raise _timed_out(timeout, "Rank 0 did not arrive, or is still waiting for another")


def _polls(timeout: datetime.timedelta) -> Iterator[None]:
    """Yields ever more rarely until the time is up."""
    start = time.monotonic()
    yield
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        time.sleep(min(0.001 + waited / 8, 0.5))
        yield


def _timed_out(timeout: datetime.timedelta, cause: str) -> Exception:
    seconds = timeout.total_seconds()
    return dist.DistStoreError(
        f"tpu_dist: init_process_group timed out after {seconds:.1f} s. {cause}."
    )
