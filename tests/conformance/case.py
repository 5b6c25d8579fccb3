"""One check of one op, module or optimizer in one dtype, and its outcome."""

import contextlib
import dataclasses
import random
import warnings
from collections.abc import Callable

import torch

from torch_tpu import _C

SEED = 42


class NothingToCheck(Exception):
    """The CPU rejects every sample, or none applies."""


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    name: str
    dtype: torch.dtype
    check: Callable[[], None] = dataclasses.field(compare=False, repr=False)

    @property
    def id(self):
        return f"{self.suite}/{self.name}/{str(self.dtype).removeprefix('torch.')}"

    def run(self):
        """The status is "native", "fallback", "failed" or "empty"."""
        before = torch.tpu.metrics()["fallbacks"]
        status, detail = "native", ""
        torch.manual_seed(SEED)
        _C.forget_sizes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                self.check()
                torch.tpu.synchronize()
            except NothingToCheck:
                status = "empty"
            except Exception as error:
                notes = " ".join(getattr(error, "__notes__", []))
                status, detail = "failed", f"{type(error).__name__}: {str(error)[:700]} {notes}"
                with contextlib.suppress(Exception):
                    torch.tpu.synchronize()
        after = torch.tpu.metrics()["fallbacks"]
        fallbacks = sorted(op for op, count in after.items() if count > before.get(op, 0))
        if fallbacks and status == "native":
            status = "fallback"
        return {"id": self.id, "status": status, "detail": detail, "fallbacks": fallbacks}


def some(samples, count):
    """At most `count` of the samples, with their numbers: the same ones on every run."""
    numbered = list(enumerate(samples))
    if count is None or len(numbered) <= count:
        return numbered
    return sorted(random.Random(SEED).sample(numbered, count), key=lambda pair: pair[0])


@contextlib.contextmanager
def noting(note):
    try:
        yield
    except Exception as error:
        error.add_note(note())
        raise
