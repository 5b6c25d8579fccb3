"""Makes accelerate, and so transformers' Trainer, treat the tpu as it treats a GPU.

accelerate has no distributed type for this device. Under torchrun it would train a separate copy
of the model in each process, and say nothing. It also refuses float16 for any device of this name.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .patch import Patch

_making_accelerator = ContextVar("making_accelerator", default=False)
_starting_join = ContextVar("starting_join", default=False)


def _is_launched() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("", "1")


@contextlib.contextmanager
def _while(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _refuse_separate_copies(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """It stands apart from `_choose_ddp`, so that it holds whatever becomes of that."""
    original(self, *args, **kwargs)
    if _is_launched() and self.num_processes == 1 and self.device.type == "tpu":
        self._reset_state()
        raise RuntimeError(
            "This version of accelerate would not synchronise gradients between the tpu "
            "processes. Install accelerate 1.16, or use DistributedDataParallel yourself."
        )


def _allow_sharding(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """accelerate shards a model only on the types of devices that it knows."""
    from accelerate import DistributedType, PartialState  # type: ignore[import-untyped]

    given = inspect.signature(original).bind(self, *args, **kwargs).arguments
    fsdp, parallelism = given.get("fsdp_plugin"), given.get("parallelism_config")
    megatron = given.get("megatron_lm_plugin")
    if fsdp or megatron or (parallelism and parallelism.total_size > 1):
        state = PartialState(given.get("cpu", False), **given.get("kwargs", {}))
        if state.device.type == "tpu" and state.distributed_type == DistributedType.MULTI_CPU:
            if megatron or (fsdp and fsdp.fsdp_version != 2):
                raise NotImplementedError(
                    f"{'Megatron-LM' if megatron else 'FSDP version 1'} does not run on the tpu. "
                    "Ask for FSDP with fsdp_version=2, or for a parallelism_config."
                )
            # Nothing that it does for this type is particular to CUDA.
            state.distributed_type = DistributedType.MULTI_GPU
    original(self, *args, **kwargs)


def _choose_ddp(original: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
    backend, kind = original(self, cpu, *args, **kwargs)
    kinds = type(kind)
    if cpu or kind != kinds.NO or not _is_launched():
        return backend, kind
    if (self.device or self.default_device).type != "tpu":
        return backend, kind
    if self.device is None:
        self.device = torch.device("tpu", int(os.environ.get("LOCAL_RANK", 0)))
        torch.accelerator.set_device_index(self.device)
    # Of its types, this one is plain DDP and assumes nothing of the device.
    return backend or "cpu:gloo,tpu:tpu_dist", kinds.MULTI_CPU


def _hide_float16(original: Any, state: Any) -> Any:
    precision = original(state)
    hides = _making_accelerator.get() and precision == "fp16" and state.device.type == "tpu"
    return "no" if hides else precision


def _make_scaler(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """The constructor is not told of float16, and the scaler that it would make is made here."""
    with _while(_making_accelerator):
        original(self, *args, **kwargs)
    if self.state.mixed_precision == "fp16" and self.state.device.type == "tpu":
        settings = self.scaler_handler.to_kwargs() if self.scaler_handler else {}
        self.native_amp, self.scaler = True, torch.amp.GradScaler("tpu", **settings)


def _is_multi_device(original: Any, self: Any) -> bool:
    """`join_uneven_inputs` does nothing unless this is true, as it is for GPUs."""
    joins = _starting_join.get() and self.use_distributed and self.device.type == "tpu"
    return bool(joins or original(self))


@contextlib.contextmanager
def _join(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with _while(_starting_join):
            stack.enter_context(original(*args, **kwargs))
        yield


_patch = functools.partial(Patch, checked_with="accelerate 1.16")
# `accelerate.accelerator` is what imports torch, and so us, when it has no Accelerator yet.
# The package imports this module after that one.
_ONCE_IT_HAS_ACCELERATOR = "accelerate.launchers"
PATCHES = [
    _patch(
        "accelerate_ddp",
        "Under `torchrun`, accelerate synchronises the ranks that train on the tpu",
        {"accelerate.state:PartialState._prepare_backend(self, cpu, ...)": _choose_ddp},
    ),
    _patch(
        "accelerate_copies",
        "accelerate raises if each rank would still train a copy of its own",
        {"accelerate.state:PartialState.__init__(self, ...)": _refuse_separate_copies},
    ),
    _patch(
        "accelerate_sharding",
        "accelerate runs FSDP2 and tensor parallelism, and refuses sharding that it would ignore",
        {
            "accelerate.state:AcceleratorState.__init__(self, ..., fsdp_plugin, ..., "
            "megatron_lm_plugin, ..., parallelism_config, ...)": _allow_sharding
        },
    ),
    _patch(
        "accelerate_float16",
        "accelerate takes float16, which it refuses for any device named tpu",
        {
            "accelerate.state:AcceleratorState.mixed_precision(self)": _hide_float16,
            "accelerate.accelerator:Accelerator.__init__(self, ...)": _make_scaler,
        },
        after=_ONCE_IT_HAS_ACCELERATOR,
    ),
    _patch(
        "accelerate_join",
        "`join_uneven_inputs` works as it does on GPUs",
        {
            "accelerate.accelerator:Accelerator.multi_device(self)": _is_multi_device,
            "accelerate.accelerator:Accelerator.join_uneven_inputs(self, ...)": _join,
        },
        after=_ONCE_IT_HAS_ACCELERATOR,
    ),
]
