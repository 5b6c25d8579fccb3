"""Raises a tensor's deferred error before a save opens its file, and not halfway through it.

safetensors needs nothing here, since it reads every tensor before it opens its file.
"""

from __future__ import annotations

import functools
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.serialization import config

from . import _C
from ._patching import after_import, wrap


def _tensors_in(saved: object, pickle_module: Any) -> list[torch.Tensor]:
    """One over each whole storage on the device. Only a pickler finds them in any object."""
    tensors = []

    class Finder(pickle_module.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> str | None:
            storage = part._untyped_storage if isinstance(part, torch.TypedStorage) else part
            if not isinstance(storage, torch.UntypedStorage):
                return None
            if storage.device.type == "tpu":
                dtype = getattr(part, "dtype", torch.uint8)
                tensors.append(torch.empty(0, dtype=dtype, device=storage.device).set_(storage))
            return "storage"

    Finder(types.SimpleNamespace(write=len), pickle.HIGHEST_PROTOCOL).dump(saved)
    return tensors


def _check(saved: object, pickle_module: Any = pickle, synchronizes: bool = False) -> None:
    """A writer that `synchronizes` would also raise any other error that nobody has seen."""
    if not (tensors := _tensors_in(saved, pickle_module)):
        return
    _C.raise_if_failed(tensors)
    for index in {tensor.device.index for tensor in tensors} if synchronizes else ():
        _C.synchronize(index)


def guard_torch_save() -> None:
    """It is wrapped before the device is used, since a program may import it by name."""

    def save(
        original: Any, obj: object, f: Any, pickle_module: Any = pickle, *args: Any, **kwargs: Any
    ) -> None:
        if _C.is_open():
            _check(obj, pickle_module, config.save.use_pinned_memory_for_d2h)
        original(obj, f, pickle_module, *args, **kwargs)

    wrap(torch.serialization, "save", save)
    torch.save = torch.serialization.save


def _states(*owners: Any) -> list[object]:
    return [owner.state_dict() for owner in owners if hasattr(owner, "state_dict")]


def _of_model(model: Any, *_: Any, state_dict: object = None, **__: Any) -> object:
    return model.state_dict() if state_dict is None else state_dict


def _of_pipeline(pipeline: Any, *_: Any, **__: Any) -> object:
    return _states(*pipeline.components.values())


def _of_trainer(trainer: Any, *_: Any, **__: Any) -> object:
    return _states(trainer.model, trainer.optimizer)


def _of_accelerator(self: Any, *_: Any, **__: Any) -> object:
    return _states(*self._models, *self._optimizers, *self._custom_objects, self.scaler)


def _of_given_model(_accelerator: Any, model: Any, *_: Any, **__: Any) -> object:
    return model.state_dict()


# These write several files, and some first delete the old ones. Each has what tells its tensors.
_SAVERS: list[tuple[str, str, str, Callable[..., object]]] = [
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _of_model),
    ("transformers.trainer", "Trainer", "_save_checkpoint", _of_trainer),
    ("peft.peft_model", "PeftModel", "save_pretrained", _of_model),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _of_model),
    ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline", "save_pretrained", _of_pipeline),
    ("accelerate.accelerator", "Accelerator", "save_state", _of_accelerator),
    ("accelerate.accelerator", "Accelerator", "save_model", _of_given_model),
]


def _guard_method(owner: str, method: str, saved_by: Callable[..., object], module: Any) -> None:
    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        _check(saved_by(*args, **kwargs))
        return original(*args, **kwargs)

    wrap(getattr(module, owner), method, save)


def _guard_distributed_checkpoint(module: Any) -> None:
    """An error in one rank's plan reaches every rank, before any of them writes."""

    def plan(original: Any, planner: Any) -> Any:
        _check(planner.state_dict, synchronizes=True)
        return original(planner)

    wrap(module.DefaultSavePlanner, "create_local_plan", plan)


def guard_libraries() -> None:
    for module, owner, method, saved_by in _SAVERS:
        after_import(module, functools.partial(_guard_method, owner, method, saved_by))
    after_import("torch.distributed.checkpoint.default_planner", _guard_distributed_checkpoint)
