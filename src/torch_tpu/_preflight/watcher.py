"""Follows a running script: its lines, steps, reads and fallbacks."""

import collections
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _C, _explain, _lines, _settings
from .trace import Arrays, Call, Launch, Product, Program, Trace, Work

_Function = TypeVar("_Function", bound=Callable[..., Any])
_T = TypeVar("_T")
# The last ops of all() and isfinite(), whose True means that nothing is wrong.
_REASSURING = ("aten::all", "aten::mul", "aten::bitwise_and", "aten::logical_and")


class EnoughSteps(BaseException):
    """Like KeyboardInterrupt, it passes through the script's `except Exception`."""


def _untraced(function: _Function) -> _Function:
    """The backend also calls these between the graphs of a compiled function."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def _instances(kind: type[_T]) -> list[_T]:
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]


def _call_has_waited() -> bool:
    """Whether the user's call into PyTorch has been here before, as `all_gather_object` will."""
    call = sys._getframe()
    while call.f_back is not None and _lines.is_library(call.f_back.f_code.co_filename):
        call = call.f_back
    # A flag that only tracers read is the mark. Keeping the frame would keep its tensors alive.
    has_waited, call.f_trace_lines = not call.f_trace_lines, False
    return has_waited


class Watcher:
    def __init__(self, most_steps: int | None) -> None:
        self.most_steps = most_steps
        self.sites = {_lines.Line("<unknown>", 0): 0}
        # By autograd's number for a node, the site of its forward op.
        self.forward_sites: dict[int, int] = {}
        self.reads: collections.Counter[tuple[int, str]] = collections.Counter()
        self.reads_at: list[int] = []
        self.fallbacks: collections.Counter[tuple[int, str, str]] = collections.Counter()
        self.misses: dict[int, tuple[str, str, bool]] = {}
        self.first_seen: dict[tuple[object, int], int] = {}
        self.pauses = 0
        # The count of launches at each step of each optimizer, and at each wait of each line.
        self.stepped: dict[int, list[int]] = collections.defaultdict(list)
        self.waited: dict[int, list[int]] = collections.defaultdict(list)
        self.names: dict[str, str] = {}

    def attach(self) -> None:
        """Call once the device is open. Its own hook then launches a step before ours counts."""
        _C.observe(self.before_compile, self.after_wait, _explain.after_departure)
        register_optimizer_step_post_hook(self.after_step)

    def _site(self) -> int:
        return self.sites.setdefault(_lines.users_line(), len(self.sites))

    @_untraced
    def locate(self) -> int:
        """An op of backward belongs to the line of its forward op."""
        if line := _lines.traced_line():
            return self.sites.setdefault(line, len(self.sites))
        if (node := torch._C._current_autograd_node()) is not None:
            return self.forward_sites.get(node._sequence_nr()) or self._site()
        site = self._site()
        self.forward_sites.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        return site

    @_untraced
    def on_read(self, op: str, type: str) -> bool:
        """Whether the read gets 1 or 0.

        A number is 1, which is a valid count, divisor and index. A flag says that all is well.
        """
        self.reads[self._site(), type] += 1
        self.reads_at.append(_C.metrics()["launches"])
        return op.startswith(_REASSURING) if type.startswith("i1[") else "non_finite" not in op

    @_untraced
    def on_fallback(self, op: str, reason: str) -> None:
        self.fallbacks[self.locate(), op, reason] += 1

    @_untraced
    def before_compile(self, miss: _C.Miss) -> str:
        line = _explain.before_compile(miss)
        explained = _explain._programs[-1]
        first = self.first_seen.setdefault((explained.line, hash(explained.ops)), self.pauses)
        self.misses[miss.number] = str(explained.line), explained.reason, first < self.pauses
        # Modules are looked for now, as they may be gone by the end, but seldom, as that is slow.
        if len(self.misses) in (1, 4, 16, 64):
            self._find_names()
        return line

    @_untraced
    def after_wait(self, cause: str) -> None:
        _explain.after_cut(cause)
        waits = self.waited[self._site()]
        # A call that waits several times ends one step, at its last wait.
        if _call_has_waited():
            del waits[-1:]
        self._pause(waits)
        if self._enough(waits) and not self.stepped and not self._has_optimizer:
            raise EnoughSteps

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        self.forward_sites.clear()
        self._pause(self.stepped[id(optimizer)])
        if self._enough(self._steps()):
            raise EnoughSteps

    def _pause(self, ends: list[int]) -> None:
        self.pauses += 1
        ends.append(_C.metrics()["launches"])

    def _enough(self, ends: list[int]) -> bool:
        return self.most_steps is not None and len(ends) >= self.most_steps

    @functools.cached_property
    def _has_optimizer(self) -> bool:
        return bool(_instances(torch.optim.Optimizer))

    def _steps(self) -> list[int]:
        """Of several optimizers, the last of those that step most often ends a step."""
        loops = list((self.stepped or self.waited).values())
        if len(loops) > 1 and self.stepped and len(loops[-1]) == len(loops[0]) - 1:
            return loops[-1]
        return max(loops, key=lambda ends: (len(ends), ends[-1]), default=[])

    def _find_names(self) -> None:
        modules = [module for module in _instances(torch.nn.Module) if "_modules" in vars(module)]
        children = {id(child) for module in modules for child in module._modules.values()}
        for root in (module for module in modules if id(module) not in children):
            for name, tensor in (*root.named_parameters(), *root.named_buffers()):
                if not torch.nn.parameter.is_lazy(tensor):
                    shape = getattr(tensor, "_local_tensor", tensor).shape
                    self.names.setdefault(str(list(shape)), name)

    def trace(self) -> Trace:
        log = _C.dry_run_notes(_settings.current().lowered_for)
        lines = [sys.intern(str(line)) for line in self.sites]
        calls = [
            Call._make((op, lines[site], *rest, list(map(Product._make, products))))
            for op, site, *rest, products in log["calls"]
        ]
        trace = Trace(
            launches=[Launch(*launch) for launch in log["launches"]],
            compiled_calls=[call for call in calls if call.in_compiled_graph],
            step_ends=self._steps(),
            has_optimizer=bool(self.stepped),
            most_tensor_bytes=torch.accelerator.max_memory_allocated(),
            reads_at=self.reads_at,
            reads={(lines[site], type): n for (site, type), n in self.reads.items()},
            fallbacks={(lines[site], op, why): n for (site, op, why), n in self.fallbacks.items()},
            names=self.names,
        )
        for number, (text, options, positions, kinds) in log["programs"].items():
            if positions:
                arrays = [
                    Arrays(type, lines[site], size, count)
                    for (type, _op, site, size), count in kinds.items()
                ]
                own = [calls[position] for position in positions]
                work = Work(*log["work"][number])
                trace.programs[number] = Program(
                    text, options, own, arrays, work, *self.misses[number]
                )
        if skipped := log["skipped_host_ops"]:
            trace.notes.append(f"{skipped} ops on large CPU tensors were skipped, and left zeros.")
        return trace
