"""Raises a tensor's deferred error before a save opens its file, and not halfway through it.

safetensors needs nothing here, since it reads every tensor before it opens its file.
"""

import pickle
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.serialization import config

from .. import _C
from .patch import Patch, When, Wrapper, wrap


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


def _save(
    original: Any, obj: object, f: Any, pickle_module: Any = pickle, *args: Any, **kwargs: Any
) -> None:
    if _C.is_open():
        _check(obj, pickle_module, config.save.use_pinned_memory_for_d2h)
    original(obj, f, pickle_module, *args, **kwargs)


def _guard_torch_save() -> None:
    wrap(torch.serialization, "save", _save)
    torch.save = torch.serialization.save


def _plan(original: Any, planner: Any) -> Any:
    """An error in one rank's plan reaches every rank, before any of them writes."""
    _check(planner.state_dict, synchronizes=True)
    return original(planner)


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


def _checking(saved_by: Callable[..., object]) -> Wrapper:
    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        _check(saved_by(*args, **kwargs))
        return original(*args, **kwargs)

    return save


def _saver(name: str, checked_with: str, target: str, wrapper: Wrapper) -> Patch:
    """Of a method that writes several files, and may first delete the old ones."""
    method = target.partition(":")[2].partition("(")[0]
    reason = f"`{method}` raises a deferred error before any file is touched"
    return Patch(name, reason, {target: wrapper}, when=When.FIRST_USE, checked_with=checked_with)


PATCHES = [
    # From the import, since a program may import it by name before it uses the device.
    Patch(
        "torch_save",
        "`torch.save` raises a tensor's deferred error before the file is opened",
        function=_guard_torch_save,
        needs=["torch.serialization:save(obj, f, pickle_module, ...)"],
    ),
    _saver(
        "distributed_save",
        Patch.checked_with,
        "torch.distributed.checkpoint.default_planner:DefaultSavePlanner.create_local_plan(self)",
        _plan,
    ),
    _saver(
        "transformers_save",
        "transformers 5.27",
        "transformers.modeling_utils:PreTrainedModel.save_pretrained(self, ...)",
        _checking(_of_model),
    ),
    _saver(
        "trainer_save",
        "transformers 5.27",
        "transformers.trainer:Trainer._save_checkpoint(self, ...)",
        _checking(_of_trainer),
    ),
    _saver(
        "peft_save",
        "peft 0.22",
        "peft.peft_model:PeftModel.save_pretrained(self, ...)",
        _checking(_of_model),
    ),
    _saver(
        "diffusers_save",
        "diffusers 0.43",
        "diffusers.models.modeling_utils:ModelMixin.save_pretrained(self, ...)",
        _checking(_of_model),
    ),
    _saver(
        "pipeline_save",
        "diffusers 0.43",
        "diffusers.pipelines.pipeline_utils:DiffusionPipeline.save_pretrained(self, ...)",
        _checking(_of_pipeline),
    ),
    _saver(
        "accelerate_save_state",
        "accelerate 1.16",
        "accelerate.accelerator:Accelerator.save_state(self, ...)",
        _checking(_of_accelerator),
    ),
    _saver(
        "accelerate_save_model",
        "accelerate 1.16",
        "accelerate.accelerator:Accelerator.save_model(self, model, ...)",
        _checking(_of_given_model),
    ),
]
