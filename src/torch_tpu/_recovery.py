"""A failed step costs no weights: the parts of that which only Python can see."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from . import _C
from ._patching import wrap

_PLAIN = (torch.Tensor, torch.nn.Parameter)
# By id. A subclass's step may call its base class's, which is wrapped too.
_stepping: set[int] = set()


def install() -> None:
    """An optimizer or a module may be made before the device opens, so these cannot wait for it."""
    with_hooks = Optimizer.profile_hook_step

    @functools.wraps(with_hooks)
    def hooked(step: Callable[..., Any]) -> Callable[..., Any]:
        return with_hooks(_all_or_nothing(step))

    Optimizer.profile_hook_step = staticmethod(hooked)  # type: ignore[method-assign,assignment]
    wrap(torch.amp.GradScaler, "step", _step_or_reset)
    for name in ("_apply", "__setstate__"):
        wrap(torch.nn.Module, name, _marking_buffers)


def on_open() -> None:
    torch.nn.modules.module.register_module_buffer_registration_hook(_mark_buffer)


def _is_idle() -> bool:
    return torch.compiler.is_compiling() or not _C.is_open()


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
def transaction(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Raises at its end if the step has failed. After any error the tensors are unchanged."""
    snapshot = _C.snapshot(tensors)
    try:
        yield
        snapshot.vet()
    except BaseException:
        snapshot.restore()
        raise
    snapshot.commit()


def _all_or_nothing(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def guarded(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _is_idle() or id(optimizer) in _stepping:
            return step(optimizer, *args, **kwargs)
        has_closure = any(map(callable, (*args, *kwargs.values())))
        return _step_or_restore(optimizer, lambda: step(optimizer, *args, **kwargs), has_closure)

    return guarded


def _step_or_restore(optimizer: Optimizer, step: Callable[[], Any], has_closure: bool) -> Any:
    everywhere = [weight for group in optimizer.param_groups for weight in group["params"]]
    weights = [weight for weight in everywhere if weight.device.type == "tpu"]
    if not weights:
        return step()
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

    snapshot = _C.snapshot(tensors_in(weights + values))
    _stepping.add(id(optimizer))
    try:
        result = step()
        snapshot.vet()
    except BaseException as error:
        if has_closure and not _is_from_the_device(error):
            # One step of L-BFGS can be a whole training run, which users end with an exception.
            del snapshot
            raise
        for table, entries in before:
            table.clear()
            table.update(entries)
        for history, items in histories:
            history[:] = items
        snapshot.restore()
        raise
    finally:
        _stepping.discard(id(optimizer))
    snapshot.commit()
    return result


def _is_from_the_device(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "on tpu" in str(error)


def _step_or_reset(
    step: Any, scaler: torch.amp.GradScaler, /, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
    """After an error, a scaler would otherwise take the next gradients to be unscaled."""
    if _is_idle() or not scaler.is_enabled() or scaler._device != "tpu":
        return step(scaler, optimizer, *args, **kwargs)
    given = {"grad_scale", "found_inf"} - vars(optimizer).keys()
    try:
        return step(scaler, optimizer, *args, **kwargs)
    except BaseException:
        record = scaler._per_optimizer_states.get(id(optimizer))
        if record is not None and record["stage"] is not torch.amp.grad_scaler.OptState.STEPPED:
            del scaler._per_optimizer_states[id(optimizer)]
        for name in given:
            vars(optimizer).pop(name, None)
        raise


def _marking_buffers(method: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = method(module, *args, **kwargs)
    if not _is_idle():
        for name, buffer in getattr(module, "_buffers", {}).items():
            _mark_buffer(module, name, buffer)
    return result


def _mark_buffer(_module: torch.nn.Module, _name: str, buffer: torch.Tensor | None) -> None:
    if not _is_idle() and type(buffer) is torch.Tensor:
        _C.mark_running_state(buffer)
