"""Where optimizers, scalers and modules take part in undoing a failed step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim import Optimizer

from .. import _C, _recovery
from .patch import Patch, When


def _is_idle() -> bool:
    return torch.compiler.is_compiling() or not _C.is_open()


def _all_or_nothing(with_hooks: Any, func: Callable[..., Any]) -> Any:
    @functools.wraps(func)
    def guarded(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _is_idle():
            return func(optimizer, *args, **kwargs)
        has_closure = any(map(callable, (*args, *kwargs.values())))
        step = functools.partial(func, optimizer, *args, **kwargs)
        return _recovery.step_or_restore(optimizer, step, has_closure)

    return with_hooks(guarded)


def _step_or_reset(
    step: Any, scaler: torch.amp.GradScaler, /, optimizer: Optimizer, *args: Any, **kwargs: Any
) -> Any:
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


def _on_this_thread(run_backward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_idle():
        return run_backward(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return run_backward(*args, **kwargs)


def _marking_buffers(method: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = method(module, *args, **kwargs)
    if not _is_idle():
        for name, buffer in getattr(module, "_buffers", {}).items():
            _mark_buffer(module, name, buffer)
    return result


def _mark_buffer(_module: torch.nn.Module, _name: str, buffer: torch.Tensor | None) -> None:
    if not _is_idle() and type(buffer) is torch.Tensor:
        _C.mark_running_state(buffer)


# An optimizer may be made before the device opens, and `Module._apply` is often what opens it.
PATCHES = [
    Patch(
        "optimizer_step",
        "An optimizer's `step` [changes nothing if it fails](errors.md)",
        {"torch.optim:Optimizer.profile_hook_step(func)": _all_or_nothing},
    ),
    Patch(
        "grad_scaler",
        "After a failed step, a `GradScaler` does not take the next gradients to be unscaled",
        {"torch.amp:GradScaler.step(self, optimizer, ...)": _step_or_reset},
        when=When.FIRST_USE,
    ),
    Patch(
        "backward_thread",
        "`backward()` runs on the thread that calls it, where Ctrl-C can interrupt its waits",
        {"torch.autograd:_engine_run_backward(t_outputs, ...)": _on_this_thread},
        when=When.FIRST_USE,
    ),
    Patch(
        "moved_buffers",
        "A module that is moved or unpickled marks its buffers, so that a failed step spares them",
        {
            "torch.nn:Module._apply(self, ...)": _marking_buffers,
            "torch.nn:Module.__setstate__(self, ...)": _marking_buffers,
        },
    ),
    Patch(
        "new_buffers",
        "A global hook marks each buffer that a module registers, for the same reason",
        function=lambda: register_module_buffer_registration_hook(_mark_buffer),
        when=When.FIRST_USE,
    ),
]
