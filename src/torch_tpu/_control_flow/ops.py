"""Each op is one node of the tape if its bodies can be captured. If not, the host drives it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .body import Body, device_tensors, kind_of, on_device

_VERDICT = (torch.bool, torch.Size())


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> list[Any]:
    tensors = device_tensors([predicate, *operands])
    if on_device(predicate) and predicate.numel() == 1:
        # The branches take the predicate too, so that they are on its device even with no operands.
        arguments = [predicate, *operands]
        first, second = (_ignoring_first(body).region(arguments) for body in (if_true, if_false))
        if first and second and first.kinds == second.kinds:
            return first.with_constants(_C.cond(first.captured, second.captured, tensors))
    return (if_true if predicate else if_false).run(list(operands))


def while_loop(test: Body, body: Body, state: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    arguments = [*state, *others]
    if state and all(map(on_device, state)):
        tested, repeated = test.region(arguments), body.region(arguments)
        kinds = list(map(kind_of, state))
        if tested and repeated and tested.kinds == [_VERDICT] and repeated.kinds == kinds:
            return _C.while_loop(tested.captured, repeated.captured, device_tensors(arguments))
    return while_loop_from_host(test, body, state, others)


def while_loop_from_host(
    test: Body, body: Body, state: Sequence[Any], others: Sequence[Any]
) -> list[Any]:
    rounds = 0
    while _is_true(*test.run([*state, *others])):
        state = body.run([*state, *others])
        rounds += 1
    # The results must not be the inputs.
    return [x.clone() if isinstance(x, Tensor) and not rounds else x for x in state]


def scan(
    body: Body,
    state: Sequence[Any],
    sequences: Sequence[Tensor],
    others: Sequence[Any],
    reverse: bool = False,
) -> list[Any]:
    if all(map(on_device, [*state, *sequences])) and len(set(map(len, sequences))) == 1:
        repeated = body.region([*state, *(x[0] for x in sequences), *others])
        if (
            repeated
            and repeated.kinds[: len(state)] == list(map(kind_of, state))
            and not any(isinstance(kind, int) for kind in repeated.kinds)
        ):
            tensors = device_tensors([*state, *sequences, *others])
            results = _C.scan(repeated.captured, tensors, len(state), len(sequences), reverse)
            return repeated.with_constants(results)
    return scan_from_host(body, state, sequences, others, reverse)


def scan_from_host(
    body: Body,
    state: Sequence[Any],
    sequences: Sequence[Tensor],
    others: Sequence[Any],
    reverse: bool = False,
) -> list[Any]:
    order = -1 if reverse else 1
    made = []
    for index in range(len(sequences[0]))[::order]:
        results = body.run([*state, *(x[index] for x in sequences), *others])
        state = results[: len(state)]
        made.append(results[len(state) :])
    columns = zip(*made[::order], strict=True)
    return [*state, *(torch.stack(x) if isinstance(x[0], Tensor) else None for x in columns)]


# What stands for each of PyTorch's operators in a graph.
BY_OPERATOR: dict[object, Callable[..., list[Any]]] = {
    torch.ops.higher_order.cond: cond,
    torch.ops.higher_order.while_loop: while_loop,
    torch.ops.higher_order.scan: scan,
}


def _ignoring_first(body: Body) -> Body:
    return body._replace(run=lambda arguments: body.run(arguments[1:]))


def _is_true(verdict: object) -> bool:
    if not isinstance(verdict, bool) and kind_of(verdict) != _VERDICT:
        raise RuntimeError(
            f"while_loop's cond_fn must return a bool or a bool tensor with no dimensions, "
            f"but it returned {verdict}"
        )
    return bool(verdict)
