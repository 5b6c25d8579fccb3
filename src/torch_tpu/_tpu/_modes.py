"""The eager mode and the matmul precision. Both hold for all threads, backward's included."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from .. import _C


class EagerMode(enum.StrEnum):
    DEBUG = "debug"
    STRICT = "strict"
    FUSED = "fused"
    # Google's names.
    DEFER_NEVER_AND_LAUNCH_BLOCKING = "debug"
    DEFER_NEVER = "strict"
    DEFER_AND_FUSE = "fused"


class Precision(enum.Enum):
    """How many passes of bfloat16 a TPU spends on a float32 matmul."""

    DEFAULT = 1
    HIGH = 3
    HIGHEST = 6


def current() -> EagerMode:
    return EagerMode(_C.get_mode().name)


def switch_to(mode: EagerMode | str) -> None:
    if mode not in list(EagerMode):
        raise ValueError(f"{mode!r} is not an eager mode. Use one of: {', '.join(EagerMode)}.")
    if mode != current():
        _C.cut_for_settings()
        _C.set_mode(_C.Mode.__members__[mode])


@contextlib.contextmanager
def set_eager_mode(mode: EagerMode | str) -> Iterator[None]:
    """Runs the ops inside a `with` block in this mode. To switch for good, assign `eager_mode`."""
    outside = current()
    switch_to(mode)
    try:
        yield
    finally:
        switch_to(outside)


@contextlib.contextmanager
def precision(mode: Precision) -> Iterator[None]:
    """Overrides `torch.get_float32_matmul_precision()` inside a `with` block."""
    if not isinstance(mode, Precision):
        raise TypeError(f"{mode!r} is not one of torch.tpu.Precision's DEFAULT, HIGH and HIGHEST")
    outside = _C.get_precision()
    _C.set_precision(_C.Precision.__members__[mode.name])
    try:
        yield
    finally:
        _C.set_precision(outside)
