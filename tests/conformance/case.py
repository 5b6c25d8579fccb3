"""One check of one op, module or optimizer in one dtype, and its outcome."""

import contextlib
import dataclasses
import random
import time
import warnings
from collections.abc import Callable

import torch

from tests.support import compile_options
from torch_tpu import _C, _settings

SEED = 42


class Findings:
    """What a check has seen. A miss does not end it, so that one cannot hide the next."""

    def __init__(self):
        self.samples = 0
        self.misses = []

    @contextlib.contextmanager
    def at(self, where):
        """Notes an exception from inside, and yields a list for more misses, all at `where()`."""
        misses = []
        try:
            yield misses
        except Exception as error:
            misses.append(miss_of(error))
        self.misses += [miss | {"where": " ".join(where().split())} for miss in misses]


def miss_of(error):
    return {"exception": type(error).__name__, "text": " ".join(str(error).split())[:700]}


def outcome_of(case_id, status, misses=(), fallbacks=(), samples=0, cpu_seconds=0.0):
    return {
        "id": case_id,
        "status": status,
        "samples": samples,
        "misses": list(misses),
        "fallbacks": list(fallbacks),
        "cpu_seconds": round(cpu_seconds, 3),
    }


@dataclasses.dataclass(frozen=True)
class Case:
    suite: str
    name: str
    dtype: torch.dtype
    check: Callable[[Findings], None] = dataclasses.field(compare=False, repr=False)

    @property
    def id(self):
        return f"{self.suite}/{self.name}/{str(self.dtype).removeprefix('torch.')}"

    @property
    def has_users_options(self):
        """Whether it leaves out the cheap compile options, even where they are set."""
        return self.suite == "forward" and self.dtype == torch.float32

    def run(self):
        """The status is "native", "fallback", "failed", or "empty" if the CPU takes no sample."""
        start, before, findings = time.process_time(), torch.tpu.metrics()["fallbacks"], Findings()
        torch.manual_seed(SEED)
        _C.forget_sizes()
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if self.has_users_options:
                stack.enter_context(compile_options(_settings.current().lowered_for.options))
            with findings.at(lambda: "outside the samples"):
                self.check(findings)
            with findings.at(lambda: "in a value that nothing read"):
                torch.tpu.synchronize()
        after = torch.tpu.metrics()["fallbacks"]
        fallbacks = sorted(op for op, count in after.items() if count > before.get(op, 0))
        if findings.misses:
            status = "failed"
        elif findings.samples == 0:
            status = "empty"
        else:
            status = "fallback" if fallbacks else "native"
        seconds = time.process_time() - start
        return outcome_of(self.id, status, findings.misses, fallbacks, findings.samples, seconds)


def some(samples, count):
    """At most `count` of the samples, with their numbers: the same ones on every run."""
    numbered = list(enumerate(samples))
    if count is None or len(numbered) <= count:
        return numbered
    return sorted(random.Random(SEED).sample(numbered, count), key=lambda pair: pair[0])
