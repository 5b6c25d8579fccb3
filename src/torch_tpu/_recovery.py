"""A failed step costs no weights: the parts of that which only Python can see."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from . import _C

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# By id. A subclass's step may call its base class's, which is wrapped too.
_stepping: set[int] = set()


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """Also those in containers, and inside wrappers such as DTensor."""
    found = []
    for value in values:
        if type(value) in _PLAIN:
            found.append(value)
        elif isinstance(value, torch.Tensor):
            names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else None
            found += tensors_in(getattr(value, name) for name in names) if names else [value]
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(value.values() if isinstance(value, dict) else value)
    return found


@contextlib.contextmanager
def transaction(
    tensors: list[torch.Tensor],
    should_undo: Callable[[BaseException], bool] = lambda _: True,
    undo_the_rest: Callable[[], None] = lambda: None,
) -> Iterator[list[torch.Tensor]]:
    """Raises at its end if the step has failed. After an error the tensors are unchanged.

    It yields a list, for any new tensors that the step keeps.
    """
    snapshot = _C.snapshot(tensors)
    made: list[torch.Tensor] = []
    try:
        yield made
        snapshot.validate(made)
    except BaseException as error:
        if should_undo(error):
            undo_the_rest()
            snapshot.restore()
        # The traceback would keep it, and it holds back launches.
        del snapshot
        raise
    snapshot.commit()


def step_or_restore(optimizer: Optimizer, step: Callable[[], Any], has_closure: bool) -> Any:
    if id(optimizer) in _stepping:
        return step()
    everywhere = [weight for group in optimizer.param_groups for weight in group["params"]]
    weights = [weight for weight in everywhere if weight.device.type == "tpu"]
    if not weights:
        return step()
    for weight in weights:
        # This reads and checks its indices. Inside the step, that would copy the whole table.
        if weight.is_leaf and weight.grad is not None and weight.grad.is_sparse:
            weight.grad = weight.grad.coalesce()
    states = list(optimizer.state.values())
    if len(weights) < len(everywhere):
        # Weights elsewhere would be costly to copy. So first see that nothing has failed.
        with transaction(tensors_in(weights)):
            states = [optimizer.state[weight] for weight in weights if weight in optimizer.state]
    # A step adds entries and rebinds them, and L-BFGS appends to its lists.
    tables: list[Any] = [optimizer.state, *states, *optimizer.param_groups]
    before = [(table, table.copy()) for table in tables if isinstance(table, dict)]
    values = [value for table, _ in before[1 : 1 + len(states)] for value in table.values()]
    histories = [(value, value.copy()) for value in values if type(value) is list]

    def should_undo(error: BaseException) -> bool:
        # One step of L-BFGS can be a whole training run, which users end with an exception.
        return not has_closure or _is_from_the_device(error)

    def restore_tables() -> None:
        for table, entries in before:
            table.clear()
            table.update(entries)
        for history, items in histories:
            history[:] = items

    saved = tensors_in(weights + values)
    with transaction(saved, should_undo, restore_tables) as made:
        _stepping.add(id(optimizer))
        try:
            result = step()
        finally:
            _stepping.discard(id(optimizer))
        known = set(map(id, saved))
        made += [x for x in tensors_in(optimizer.state.values()) if id(x) not in known]
    return result


def _is_from_the_device(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "on tpu" in str(error)
