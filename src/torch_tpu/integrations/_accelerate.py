"""Makes accelerate, and so transformers' Trainer, treat the tpu as it treats a GPU.

accelerate has no distributed type for this device. Under torchrun it would train a separate copy
of the model in each process, and say nothing. It also refuses float16 for any device of this name.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .._patching import after_import, wrap

_making_accelerator = ContextVar("making_accelerator", default=False)
_starting_join = ContextVar("starting_join", default=False)


def install() -> None:
    after_import("accelerate.state", _refuse_separate_copies)
    after_import("accelerate.state", _refuse_sharding)
    after_import("accelerate.state", _use_ddp)
    # `accelerate.accelerator` is what imports torch, and so us, when it has no Accelerator yet.
    # The package imports this module after that one.
    after_import("accelerate.launchers", _allow_float16)
    after_import("accelerate.launchers", _allow_uneven_inputs)


def _is_launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


@contextlib.contextmanager
def _while(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _refuse_separate_copies(module: Any) -> None:
    """It stands apart from `_use_ddp`, so that it holds whatever becomes of that."""

    def initialise(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if _is_launched() and self.num_processes == 1 and self.device.type == "tpu":
            self._reset_state()
            raise RuntimeError(
                "This version of accelerate would not synchronise gradients between the tpu "
                "processes. Install accelerate 1.16, or use DistributedDataParallel yourself."
            )

    wrap(module.PartialState, "__init__", initialise)


def _refuse_sharding(module: Any) -> None:
    """accelerate would drop these settings, and keep the whole model on every chip."""

    def initialise(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.device.type != "tpu" or self.num_processes == 1:
            return
        parallelism = kwargs.get("parallelism_config")
        asked = {
            "FSDP": kwargs.get("fsdp_plugin") is not None,
            "Megatron-LM": kwargs.get("megatron_lm_plugin") is not None,
            "a parallelism_config": parallelism is not None and parallelism.total_size > 1,
        }
        if names := [name for name, is_asked in asked.items() if is_asked]:
            self._reset_state()
            raise NotImplementedError(
                f"accelerate offers {names[0]} only on devices that it knows. On the tpu, leave "
                "it out to get DDP, or call torch.distributed.fsdp.fully_shard yourself."
            )

    wrap(module.AcceleratorState, "__init__", initialise)


def _use_ddp(module: Any) -> None:
    kinds = module.DistributedType

    def choose(original: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        backend, kind = original(self, cpu, *args, **kwargs)
        if cpu or kind != kinds.NO or not _is_launched():
            return backend, kind
        if (self.device or self.default_device).type != "tpu":
            return backend, kind
        if self.device is None:
            self.device = torch.device("tpu", int(os.environ.get("LOCAL_RANK", 0)))
            torch.accelerator.set_device_index(self.device)
        # Of its types, this one is plain DDP and assumes nothing of the device.
        return backend or "cpu:gloo,tpu:tpu_dist", kinds.MULTI_CPU

    wrap(module.PartialState, "_prepare_backend", choose)


def _allow_float16(_: Any) -> None:
    """The constructor is not told of float16, and the scaler that it would make is made here."""
    accelerate = importlib.import_module("accelerate.accelerator")
    precision_of = accelerate.AcceleratorState.mixed_precision.fget

    def is_float16(state: Any) -> bool:
        return bool(precision_of(state) == "fp16" and state.device.type == "tpu")

    def precision(state: Any) -> Any:
        return "no" if _making_accelerator.get() and is_float16(state) else precision_of(state)

    def initialise(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        with _while(_making_accelerator):
            original(self, *args, **kwargs)
        if is_float16(self.state):
            settings = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
            self.native_amp, self.scaler = True, torch.amp.GradScaler("tpu", **settings)

    wrap(accelerate.Accelerator, "__init__", initialise)
    accelerate.AcceleratorState.mixed_precision = property(precision)


def _allow_uneven_inputs(_: Any) -> None:
    """`join_uneven_inputs` does nothing unless `multi_device` is true, as it is for GPUs."""
    accelerator = importlib.import_module("accelerate.accelerator").Accelerator
    is_multi_device = accelerator.multi_device.fget

    def multi_device(self: Any) -> bool:
        joins = _starting_join.get() and self.use_distributed and self.device.type == "tpu"
        return bool(joins or is_multi_device(self))

    @contextlib.contextmanager
    def join(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with _while(_starting_join):
                stack.enter_context(original(*args, **kwargs))
            yield

    wrap(accelerator, "join_uneven_inputs", join)
    accelerator.multi_device = property(multi_device)
