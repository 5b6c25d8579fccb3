"""Runs a model's Python once, and from then on only its captured ops, as a CUDA graph does."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _C
from .._capture import BySignature, Function, Routine, Statement, capture, join
from .._distributed.groups import fusing_world

# Joined layers run as so many equal groups, which share one program.
_GROUPS = 4


class TracedFunction:
    """A function of tensors, and of constants by keyword, that reads no tensor's value.

    It is traced once for each signature, on which alone its programs depend: they take in no op
    from before or after the call, and are never padded. So none compiles after a warm-up. An
    argument is donated only if the function writes to it.

    A program ends at each `boundary()`, so a model's layers share one. With `joins`, it ends at
    only a few of them, which trades a longer compile for fewer launches.
    """

    def __init__(self, function: Callable[..., Any], joins: bool = False) -> None:
        self._function, self._joins = function, joins
        self._routines = BySignature[Routine]()

    def __call__(self, *tensors: Tensor, **constants: object) -> Any:
        """The function's tensor, or a list of them if it returns several."""
        _C.end_program()
        arguments = list(tensors)
        key = tensors[0].device, *constants.items()
        results = self._routines.get(arguments, key, lambda: self._trace(arguments, constants))(
            arguments
        )
        return results if len(results) > 1 else results[0]

    def _trace(self, tensors: list[Tensor], constants: dict[str, object]) -> Routine:
        # A capture cannot use a weight that is still to be computed.
        torch.accelerator.synchronize()
        device, tracer, results = tensors[0].device.index, _Tracer(), list[int]()

        def trace(placeholders: list[Tensor]) -> list[Tensor]:
            tracer.number_all(placeholders)
            with torch.compiler.set_stance("force_eager"), torch.no_grad(), tracer:
                made = self._function(*placeholders, **constants)
            results.extend(map(tracer.number_of, tree_leaves(made)))
            return []

        # The capture itself is dropped. It provides placeholders, on which nothing runs.
        capture(trace, tensors, device)
        pieces = _joined(tracer.layers) if self._joins else tracer.layers
        statements = _programs([piece for piece in pieces if piece], results, tracer, device)
        return Routine(range(len(tensors)), statements, results, tracer.weights, _C.end_program)


def boundary() -> None:
    """Ends a layer of the `TracedFunction` that is being traced, if there is one."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, _Tracer):
            mode.layers.append([])


@dataclasses.dataclass(frozen=True)
class _Op:
    statement: Statement
    written_storages: frozenset[int] = frozenset()
    is_collective: bool = False


def _joined(layers: list[list[_Op]]) -> list[list[_Op]]:
    """The first and the last are only parts of layers, and unlike the rest."""
    size, spare = divmod(len(layers) - 2, _GROUPS)
    edges = [0, *(range(1 + spare, len(layers), size) if size > 1 else ()), len(layers)]
    return [list(itertools.chain(*layers[a:b])) for a, b in itertools.pairwise(edges)]


def _programs(
    pieces: list[list[_Op]], results: Sequence[Hashable], tracer: "_Tracer", device: int
) -> list[Statement]:
    """A statement for each piece, whose collectives are part of its program if they can be."""
    if fusing_world() is None:
        return _programs_apart(pieces, results, tracer, device)
    statements = []
    for ops, whole in zip(pieces, _join(pieces, results), strict=True):
        _refuse_aliased_writes(ops, [tracer.storages[number] for number in whole.inputs])
        apart = _programs_apart([ops], whole.outputs, tracer, device)
        otherwise = Routine(whole.inputs, apart, whole.outputs, after_each=_C.end_program)
        statements.append(whole._replace(run=_Program(whole.run, device, otherwise)))
    return statements


def _programs_apart(
    pieces: list[list[_Op]], results: Sequence[Hashable], tracer: "_Tracer", device: int
) -> list[Statement]:
    runs = [
        list(run) for ops in pieces for _, run in itertools.groupby(ops, lambda x: x.is_collective)
    ]
    statements = []
    for ops, whole in zip(runs, _join(runs, results), strict=True):
        _refuse_aliased_writes(ops, [tracer.storages[number] for number in whole.inputs])
        run = whole.run if ops[0].is_collective else _Program(whole.run, device)
        statements.append(whole._replace(run=run))
    return statements


def _join(runs: list[list[_Op]], results: Sequence[Hashable]) -> list[Statement]:
    return join([[op.statement for op in run] for run in runs], results)


class _Program:
    """Captures a function when it is first called, since only then are its inputs known.

    With `apart` it may have collectives. That does the same work if the ranks' programs differ.
    """

    def __init__(self, function: Function, device: int, apart: Function | None = None) -> None:
        self._capture = functools.partial(
            capture, function, device=device, with_collectives=apart is not None
        )
        self._captured: Function | None = None
        self._apart = apart

    def __call__(self, tensors: list[Tensor]) -> list[Any]:
        if self._captured is None:
            with torch.no_grad():
                self._captured = self._capture(tensors)
        results: list[Any] | None = self._captured(tensors)
        return self._apart(tensors) if results is None and self._apart else results or []


def _refuse_aliased_writes(ops: list[_Op], input_storages: list[int]) -> None:
    """A capture takes its inputs to be distinct, so one would miss a write to another."""
    if any(input_storages.count(storage) > 1 for op in ops for storage in op.written_storages):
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
        self.layers: list[list[_Op]] = [[]]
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
            self.layers[-1].append(_Op(collective, is_collective=True))
            # Tracing must not involve the peers. A collective's result is its first argument.
            return args[0], torch._C._distributed_c10d.FakeWork().boxed()
        results = op(*args, **kwargs)
        outputs, written = self.number_all(_on_device(results)), _written_by(op, args, kwargs)
        if outputs or written:
            statement = Statement(_op(op, template), inputs, outputs)
            self.layers[-1].append(_Op(statement, frozenset(map(_storage_of, written))))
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
