"""Runs a model's Python once, and from then on only its ops, as a CUDA graph does.

The ops are captured in pieces, which end at each `boundary()` and at each collective. A model's
layers thus share a program, and the host pays for one node and one launch a layer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _C
from .buckets import launch

# The tensors of a run, by number.
_Values = dict[int, Tensor]


@dataclasses.dataclass(frozen=True)
class _Slot:
    number: int


class _Call(NamedTuple):
    op: Any
    # With a slot in place of each tensor on the device.
    arguments: Any
    results: list[int]
    # The storages that it writes to.
    writes: list[int]

    @property
    def operands(self) -> list[int]:
        return [leaf.number for leaf in tree_leaves(self.arguments) if isinstance(leaf, _Slot)]

    @property
    def is_collective(self) -> bool:
        return bool(self.op.namespace == "c10d")

    def run(self, values: _Values) -> Any:
        args, kwargs = tree_map_only(_Slot, lambda slot: values[slot.number], self.arguments)
        return self.op(*args, **kwargs)


def _on_device(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.device.type == "tpu"]


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Tracer(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.runs: list[list[_Call]] = [[]]
        # By number. They are held, so that no id is used twice.
        self.tensors = list(inputs)
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        # What the function found by itself, such as weights.
        self.state: _Values = {}

    def number_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self.numbers:
            self.state[self._add(tensor)] = tensor
        return self.numbers[id(tensor)]

    def _add(self, tensor: Tensor) -> int:
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        return self.numbers[id(tensor)]

    def _slot(self, tensor: Tensor) -> _Slot | Tensor:
        return _Slot(self.number_of(tensor)) if tensor.device.type == "tpu" else tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = _Call(op, tree_map_only(Tensor, self._slot, (args, kwargs)), [], [])
        if call.is_collective:
            self.runs += [[call], []]
            # It writes to its first argument, and the peers are not asked yet.
            return args[0], torch._C._distributed_c10d.FakeWork().boxed()
        results = op(*args, **kwargs)
        call.results.extend(self._add(tensor) for tensor in _on_device(results))
        for i, parameter in enumerate(op._schema.arguments):
            if parameter.is_write:
                written = args[i] if i < len(args) else kwargs.get(parameter.name)
                call.writes.extend(map(_storage_of, _on_device(written)))
        if call.results or call.writes:
            self.runs[-1].append(call)
        return results


def boundary() -> None:
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, _Tracer):
            mode.runs.append([])


class _Piece:
    def __init__(self, calls: list[_Call], needed: set[int]) -> None:
        """`needed` is what later pieces read."""
        made = [number for call in calls for number in call.results]
        read = dict.fromkeys(number for call in calls for number in call.operands)
        self.inputs = [number for number in read if number not in made]
        self._outputs = [number for number in made if number in needed]
        self._spent = [number for number in self.inputs if number not in needed]
        self._calls = calls
        self._graph: _C.CapturedGraph | None = None

    def __call__(self, values: _Values) -> None:
        if self._calls[0].is_collective:
            torch.distributed.Work.unbox(self._calls[0].run(values)[1]).wait()
        else:
            inputs = [values[number] for number in self.inputs]
            if self._graph is None:
                self._graph = _capture(self._interpret, inputs)
            values.update(zip(self._outputs, self._graph(inputs), strict=True))
        for number in self._spent:
            del values[number]

    def _interpret(self, inputs: list[Tensor]) -> list[Tensor]:
        values = dict(zip(self.inputs, inputs, strict=True))
        for call in self._calls:
            values.update(zip(call.results, _on_device(call.run(values)), strict=True))
        return [values[number] for number in self._outputs]


def _capture(
    function: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]
) -> _C.CapturedGraph:
    return _C.capture(function, inputs, torch.accelerator.current_device_index(), False)


class Replay:
    """`function`, for inputs like these. It may write only to its inputs, and read no value."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        torch.accelerator.synchronize()
        runs: list[list[_Call]] = []
        storages: list[int] = []

        def trace(placeholders: list[Tensor]) -> list[Tensor]:
            with torch.compiler.set_stance("force_eager"), _Tracer(placeholders) as tracer:
                result = function(*placeholders)
            self._result, self._state = tracer.number_of(result), tracer.state
            runs.extend(filter(None, tracer.runs))
            storages.extend(map(_storage_of, tracer.tensors))
            return []

        # Only for its placeholders, on which nothing runs.
        _capture(trace, list(inputs))
        self._pieces: list[_Piece] = []
        needed = {self._result}
        for calls in reversed(runs):
            self._pieces.insert(0, _Piece(calls, needed))
            needed.update(self._pieces[0].inputs)
            # A capture takes its inputs to be distinct.
            taken = [storages[number] for number in self._pieces[0].inputs]
            if any(taken.count(storage) > 1 for call in calls for storage in call.writes):
                raise NotImplementedError(
                    'This model cannot be served on "tpu": it keeps two views of a tensor across '
                    "an attention or a collective, and then writes to one. Clone one of them."
                )

    def __call__(self, *inputs: Tensor) -> Tensor:
        values = self._state | dict(enumerate(inputs))
        for piece in self._pieces:
            piece(values)
            launch()
        result: Tensor = values[self._result]
        return result
