"""The eager mode and the matmul precision. Both hold for all threads, backward's included."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from .. import _C
from .._settings import Setting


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


_mode = Setting(_C.get_mode, _C.set_mode)
_precision = Setting(_C.get_precision, _C.set_precision, cuts=False)


def current() -> EagerMode:
    return EagerMode(_C.get_mode().name)


def _parsed(mode: EagerMode | str) -> _C.Mode:
    if mode not in list(EagerMode):
        raise ValueError(f"{mode!r} is not an eager mode. Use one of: {', '.join(EagerMode)}.")
    return _C.Mode.__members__[mode]


def switch_to(mode: EagerMode | str) -> None:
    _mode.assign(_parsed(mode))


@contextlib.contextmanager
def set_eager_mode(mode: EagerMode | str) -> Iterator[None]:
    """Runs the ops inside a `with` block in this mode. To switch for good, assign `eager_mode`."""
    with _mode.within(_parsed(mode)):
        yield


@contextlib.contextmanager
def precision(mode: Precision) -> Iterator[None]:
    """Overrides `torch.get_float32_matmul_precision()` inside a `with` block."""
    if not isinstance(mode, Precision):
        raise TypeError(f"{mode!r} is not one of torch.tpu.Precision's DEFAULT, HIGH and HIGHEST")
    with _precision.within(_C.Precision.__members__[mode.name]):
        yield
