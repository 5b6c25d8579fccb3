"""Runs a model's Python once, and from then on only its captured ops, as a CUDA graph does."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from .._capture import BySignature, Function, Routine, Statement, capture, join
from .fixed import end_program, fixed


class TracedFunction:
    """A function of tensors, and of constants by keyword, that reads no tensor's value.

    It is traced once for each signature. A program ends at each `boundary()` and each collective,
    so a model's layers share one, and the host pays for one node and one launch a layer.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function, self._routines = function, BySignature[Routine]()

    @fixed
    def __call__(self, *tensors: Tensor, **constants: object) -> Tensor:
        arguments = list(tensors)
        routine = self._routines.get(
            arguments, constants.items(), lambda: self._trace(arguments, constants)
        )
        result: Tensor = routine(arguments)[0]
        return result

    def _trace(self, tensors: list[Tensor], constants: dict[str, object]) -> Routine:
        # A capture cannot use a weight that is still to be computed.
        torch.accelerator.synchronize()
        device, tracer, results = torch.accelerator.current_device_index(), _Tracer(), []

        def trace(placeholders: list[Tensor]) -> list[Tensor]:
            tracer.number_all(placeholders)
            with torch.compiler.set_stance("force_eager"), tracer:
                results.append(tracer.number_of(self._function(*placeholders, **constants)))
            return []

        # The capture itself is dropped. It provides placeholders, on which nothing runs.
        capture(trace, tensors, device)
        runs = [run for run in tracer.runs if run.statements]
        statements = []
        for run, whole in zip(runs, join([run.statements for run in runs], results), strict=True):
            _refuse_aliased_writes(run, [tracer.storages[number] for number in whole.inputs])
            once = whole.run if run.is_collective else _captured_at_first_call(whole.run, device)
            statements.append(whole._replace(run=once))
        return Routine(range(len(tensors)), statements, results, tracer.weights, end_program)


def boundary() -> None:
    """Ends a program of the `TracedFunction` that is being traced, if there is one."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, _Tracer):
            mode.runs.append(_Run())


def _captured_at_first_call(function: Function, device: int) -> Function:
    """Captures `function` when it is first called, since only then are its inputs known."""
    captured: Function | None = None

    def call(tensors: list[Tensor]) -> list[Any]:
        nonlocal captured
        captured = captured or capture(function, tensors, device)
        return captured(tensors)

    return call


@dataclasses.dataclass
class _Run:
    """The ops of one program."""

    statements: list[Statement] = dataclasses.field(default_factory=list)
    written_storages: set[int] = dataclasses.field(default_factory=set)
    is_collective: bool = False


def _refuse_aliased_writes(run: _Run, input_storages: list[int]) -> None:
    """A capture takes its inputs to be distinct, so one would miss a write to another."""
    if any(input_storages.count(storage) > 1 for storage in run.written_storages):
        raise NotImplementedError(
            'This model cannot be served on "tpu": it keeps two views of a tensor across '
            "an attention or a collective, and then writes to one. Clone one of them."
        )


@dataclasses.dataclass(frozen=True)
class _Operand:
    """Stands for a tensor in an op's arguments, by its position in the statement's inputs."""

    position: int


def _on_device(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.device.type == "tpu"]


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Tracer(TorchDispatchMode):
    """Writes each op down as a statement, in which numbers name the tensors on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.runs = [_Run()]
        # By number: each tensor's storage, and the tensors that the function found by itself.
        self.storages: dict[Hashable, int] = {}
        self.weights: dict[int, Tensor] = {}
        # By id. The tensor is held, so that no other gets its id.
        self._numbers: dict[int, tuple[int, Tensor]] = {}

    def number_all(self, tensors: list[Tensor]) -> list[int]:
        """Gives new numbers, even to a tensor that has one."""
        first = len(self.storages)
        for number, tensor in enumerate(tensors, first):
            self._numbers[id(tensor)], self.storages[number] = (number, tensor), _storage_of(tensor)
        return list(range(first, len(self.storages)))

    def number_of(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self.weights[self.number_all([tensor])[0]] = tensor
        return self._numbers[id(tensor)][0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs: list[int] = []

        def operand(tensor: Tensor) -> _Operand | Tensor:
            if tensor.device.type != "tpu":
                return tensor
            inputs.append(self.number_of(tensor))
            return _Operand(len(inputs) - 1)

        template = tree_map_only(Tensor, operand, (args, kwargs))
        if op.namespace == "c10d":
            collective = Statement(_collective(op, template), inputs, ())
            self.runs += [_Run([collective], is_collective=True), _Run()]
            # Tracing must not involve the peers. A collective's result is its first argument.
            return args[0], torch._C._distributed_c10d.FakeWork().boxed()
        results = op(*args, **kwargs)
        outputs, written = self.number_all(_on_device(results)), _written_by(op, args, kwargs)
        if outputs or written:
            self.runs[-1].statements.append(Statement(_op(op, template), inputs, outputs))
            self.runs[-1].written_storages.update(map(_storage_of, written))
        return results


def _written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return _on_device([given.get(parameter.name) for parameter in parameters if parameter.is_write])


def _call(op: Any, template: Any, operands: list[Tensor]) -> Any:
    args, kwargs = tree_map_only(_Operand, lambda operand: operands[operand.position], template)
    return op(*args, **kwargs)


def _op(op: Any, template: Any) -> Function:
    return lambda operands: _on_device(_call(op, template, operands))


def _collective(op: Any, template: Any) -> Function:
    def run(operands: list[Tensor]) -> list[Tensor]:
        torch.distributed.Work.unbox(_call(op, template, operands)[1]).wait()
        return []

    return run
