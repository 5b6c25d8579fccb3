"""Hands programs to libtpu in other processes, so that its crash is a finding like any other."""

import contextlib
import ctypes
import dataclasses
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from _systole import variables
from _systole.chips import Slice

from .. import _C
from .._distributed.groups import Chip
from .._settings import Option
from . import targets
from .targets import Analysis
from .trace import Call, Program, Trace

_T = TypeVar("_T")
_SET_PARENT_DEATH_SIGNAL = 1
_OUT_OF_HBM = re.compile(r"out of memory (on|in memory space) hbm|HbmOom|exceed.*hbm", re.I)
_NEEDED = re.compile(r"(?:\(|Used )([\d.]+[KMGT])")
_WAY_OUT = "Or pass --no-compile, for the parts of the report that need no libtpu."


@dataclasses.dataclass
class Outcome:
    """It has neither an analysis nor an error if libtpu was not asked."""

    analysis: Analysis | None = None
    cpu_seconds: float = 0
    error: str = ""
    # The op that does not compile even by itself.
    culprit: Call | None = None

    @property
    def too_large(self) -> bool:
        return bool(_OUT_OF_HBM.search(self.error))

    @property
    def bytes_wanted(self) -> int:
        """What libtpu said that a program which is too large needs."""
        match = _NEEDED.search(self.error) if self.too_large else None
        return variables.size(match[1]) if match else 0


def _workers() -> int:
    """Most of a compile takes one core, and a large one up to 4 GiB."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(len(os.sched_getaffinity(0)), memory >> 32, 8), 1)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))


def _load(target: Slice) -> _C.Topology:
    topology = targets.topology(target)
    # libtpu would answer these with a stack dump.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    return topology


def _describe(target: Slice) -> tuple[list[Chip], str, int]:
    topology = _load(target)
    capacity = int(topology.attributes()["device_memory_bytes_limit"])
    return targets.ranks_of(target, _C.chips_of(topology)), topology.kind(), capacity


def _compile(text: str, target: Slice, options: dict[str, Option], serialize: bool) -> Outcome:
    _load(target)
    start = time.process_time()
    try:
        outcome = Outcome(targets.analyse(text, str(target), options, serialize))
    except RuntimeError as error:
        outcome = Outcome(error=str(error).strip())
    outcome.cpu_seconds = time.process_time() - start
    return outcome


class Libtpu:
    def __init__(self, target: Slice) -> None:
        self.target = target
        self.pool: ProcessPoolExecutor | None = None
        self.alone: dict[str, Outcome] = {}

    def close(self) -> None:
        if self.pool:
            # A compile that is under way could take minutes.
            for worker in multiprocessing.active_children():
                worker.kill()
            self.pool.shutdown(cancel_futures=True)
        self.pool = None

    def _submit(self, function: Callable[..., _T], *arguments: Any) -> Future[_T]:
        # This process has opened no plugin, so a fork is safe, and saves importing torch again.
        self.pool = self.pool or ProcessPoolExecutor(
            _workers(), multiprocessing.get_context("fork"), _end_with_parent
        )
        return self.pool.submit(function, *arguments)

    def _call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        try:
            return self._submit(function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise RuntimeError("libtpu crashed, or this machine ran out of memory") from None

    def describe(self) -> tuple[list[Chip], str, int]:
        """The id of each rank's device, their kind, and the bytes of HBM of one."""
        try:
            library = targets.library()
        except ValueError as error:
            raise ValueError(f"{error} {_WAY_OUT}") from None
        try:
            return self._call(_describe, self.target)
        except RuntimeError as error:
            raise ValueError(
                f"{library} cannot compile for {self.target}: {error}\n"
                f"Run `pip install --upgrade libtpu`, and check TPU_LIBRARY_PATH. {_WAY_OUT}"
            ) from None

    def _try(self, text: str, options: dict[str, Option], serialize: bool = False) -> Outcome:
        try:
            return self._call(_compile, text, self.target, options, serialize)
        except RuntimeError as error:
            return Outcome(error=str(error))

    def compile(self, trace: Trace, serialize: bool) -> Iterator[tuple[int, Outcome]]:
        waiting = dict(sorted(trace.programs.items(), key=lambda item: -len(item[1].text)))
        # A crash ends all the compiles that are under way, so the rest then go one at a time.
        with contextlib.suppress(BrokenProcessPool):
            numbers = {
                self._submit(_compile, each.text, self.target, each.options, serialize): number
                for number, each in waiting.items()
            }
            for future in as_completed(numbers):
                yield numbers[future], future.result()
                del waiting[numbers[future]]
        if waiting:
            self.close()
        for number, program in waiting.items():
            yield number, self._try(program.text, program.options, serialize)

    def culprit(self, program: Program, trace: Trace) -> Call | None:
        call = self._first_failing(program.calls, program.options)
        if call and call.op == "a compiled graph":
            return self._first_failing(trace.compiled_calls, program.options) or call
        return call

    def _first_failing(self, calls: list[Call], options: dict[str, Option]) -> Call | None:
        nothing = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
        # If even this fails, the options are at fault, and no op is.
        if self._try(nothing, options).error:
            return None
        for call in (call for call in calls if call.results):
            if call.text not in self.alone:
                self.alone[call.text] = self._try(call.text, options)
            if self.alone[call.text].error and not self.alone[call.text].too_large:
                return call
        return None
