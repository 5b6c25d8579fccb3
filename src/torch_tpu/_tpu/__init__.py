"""`torch.tpu`. It mirrors `torch.cuda`, and adds the eager modes and reports on compilation."""

# Whatever is imported here is a member. PyTorch looks up the private functions by name.
# ruff: noqa: F401

import sys as _sys
import types as _types

import torch as _torch

from .. import _C, _settings, _xla_options
from .._explain import explain, forbid_compiles, metrics
from . import _modes, amp, compiler, distributed, ops, optimizers, pallas
from ._devices import (
    TpuVersion,
    _is_in_bad_fork,
    _lazy_init,
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from ._dynamic import mark_dynamic, set_dynamic_shapes
from ._export import StableHLOModule, export_stablehlo
from ._memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from ._modes import EagerMode, Precision, precision, set_eager_mode
from ._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from ._streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)

OutOfMemoryError = _torch.OutOfMemoryError

__all__ = [name for name in dir() if not name.startswith("_")]


class _Module(_types.ModuleType):
    @property
    def eager_mode(self) -> EagerMode:
        return EagerMode(_settings.current().mode.name)

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode | str) -> None:
        _settings.assign(mode=_modes.parsed(mode))

    @property
    def check_nan(self) -> bool:
        """Whether Debug raises at the first NaN that is made from inputs that had none."""
        return _settings.current().check_nan

    @check_nan.setter
    def check_nan(self, enabled: bool) -> None:
        _settings.assign(check_nan=bool(enabled))

    @property
    def allow_excess_precision(self) -> bool:
        """Whether XLA may skip the rounding between fused ops on 16-bit floats."""
        return bool(_settings.current().xla_options.get("xla_allow_excess_precision"))

    @allow_excess_precision.setter
    def allow_excess_precision(self, allowed: bool) -> None:
        options = _xla_options.checked({"xla_allow_excess_precision": bool(allowed)})
        _settings.assign(xla_options=options)

    @property
    def default_generators(self) -> tuple[_torch.Generator, ...]:
        return tuple(_C.default_generator(index) for index in range(device_count()))

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing restores the device's random state only if this holds."""
        return is_initialized()


_sys.modules[__name__].__class__ = _Module
_sys.modules["torch.tpu.amp"] = amp
_sys.modules["torch.tpu.compiler"] = compiler
_sys.modules["torch.tpu.ops"] = ops
_sys.modules["torch.tpu.optimizers"] = optimizers
_sys.modules["torch.tpu.pallas"] = pallas
_sys.modules["torch.tpu.distributed"] = distributed
