"""Turns a callable into single nodes of the tape, for `torch.compile` and for serving.

Each of those traces its callable into statements, one for each op. It joins runs of them, captures
each run, and executes the runs as a `Routine`. A captured run costs the host one node a call.

Donations follow from the statements alone. A routine lets go of each value after the last statement
that reads it, so that XLA can reuse its buffer. That includes the arguments: a caller donates one
by keeping no reference to it, or by having the routine write to it.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from . import _C, _jax

Function = Callable[[list[Any]], list[Any]]
_T = TypeVar("_T")
_MOST_SIGNATURES = 64
# The libraries whose ops do nothing but compute their results.
LIBRARIES = {"aten", "prims", "systole"}
# How a capture says that an op needs the CPU, or a value on the host.
_REFUSALS = (
    "cannot be part of a program, because",
    "the host needs a value of the graph",
    # That of a placeholder itself.
    "this tensor's value was never computed",
)


def is_ours(op: "torch._ops.OpOverload") -> bool:
    """False for an op of the user's, which might do anything, and so is called each time."""
    return op.namespace in LIBRARIES or op.name() in _jax.OPS


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_refusal(error: RuntimeError) -> bool:
    text = str(error)
    return "Systole has a bug:" not in text and any(refusal in text for refusal in _REFUSALS)


class Statement(NamedTuple):
    """`outputs = run(inputs)`, where the tracer chooses what names a value."""

    run: Function
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


class Routine:
    """Runs statements in order. It takes its arguments as a list, which it empties.

    `after_each` is called once the routine has let go of the values that a statement has spent.
    """

    def __init__(
        self,
        parameters: Sequence[Hashable],
        statements: Sequence[Statement],
        results: Sequence[Hashable],
        constants: Mapping[Any, Any] | None = None,
        after_each: Callable[[], None] | None = None,
    ) -> None:
        self._parameters, self._results, self._after_each = parameters, results, after_each
        self._constants = dict(constants or {})
        # Each statement comes with the values that nothing after it needs.
        self._statements: list[tuple[Statement, set[Hashable]]] = []
        needed = set(results)
        for statement in reversed(statements):
            self._statements.append((statement, {*statement.inputs, *statement.outputs} - needed))
            needed.update(statement.inputs)
        self._statements.reverse()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = self._constants.copy()
        values.update(zip(self._parameters, arguments, strict=True))
        arguments.clear()
        for (run, inputs, outputs), spent in self._statements:
            values.update(zip(outputs, run([values[name] for name in inputs]), strict=True))
            for name in spent:
                del values[name]
            if self._after_each:
                self._after_each()
        return [values[name] for name in self._results]


def join(runs: Sequence[Sequence[Statement]], results: Collection[Hashable]) -> list[Statement]:
    """Makes one statement of each run, whose outputs are what later runs or the results need."""
    joined, needed = [], set(results)
    for run in reversed(runs):
        made = dict.fromkeys(name for statement in run for name in statement.outputs)
        read = dict.fromkeys(name for statement in run for name in statement.inputs)
        inputs = [name for name in read if name not in made]
        outputs = [name for name in made if name in needed]
        joined.append(Statement(Routine(inputs, run, outputs), inputs, outputs))
        needed.update(inputs)
    return joined[::-1]


def capture(
    function: Function,
    tensors: list[Tensor],
    device: int,
    with_offsets: bool = False,
    with_collectives: bool = False,
) -> Callable[[list[Tensor]], Any]:
    """Runs `function` on placeholders like `tensors`. The result does the same as one node.

    The placeholders share no storage and have no gaps, unless `with_offsets` asks for the tensors'
    own strides and offsets. Raises RuntimeError if an op needs a value or the CPU.

    With collectives, the result returns None and does nothing if the ranks' graphs differ.
    """
    # The results that are no tensors, by position. They are the same at each call.
    constants: dict[int, Any] = {}

    def tensor_results(placeholders: list[Tensor]) -> list[Tensor]:
        results = function(placeholders)
        constants.update((i, x) for i, x in enumerate(results) if not isinstance(x, Tensor))
        return [result for result in results if isinstance(result, Tensor)]

    graph = _C.capture(tensor_results, tensors, device, with_offsets, with_collectives)

    def with_constants(arguments: list[Tensor]) -> Any:
        results: Any = graph(arguments)
        for position, constant in constants.items() if results is not None else ():
            results.insert(position, constant)
        return results

    return with_constants if constants else graph


class BySignature(Generic[_T]):
    """Keeps what was made for the latest signatures: tensors' types and strides, and constants."""

    def __init__(self, with_offsets: bool = False) -> None:
        self._with_offsets = with_offsets
        self._made: dict[tuple[object, ...], _T] = {}

    def get(self, tensors: list[Tensor], constants: Iterable[object], make: Callable[[], _T]) -> _T:
        # By repr, because 1, 1.0 and True are equal, as are the two zeros.
        key = _C.layout_key(tensors, self._with_offsets), *map(repr, constants)
        made = self._made.get(key)
        if made is None:
            if len(self._made) >= _MOST_SIGNATURES:
                self._made.pop(next(iter(self._made)), None)
            made = self._made[key] = make()
        return made
