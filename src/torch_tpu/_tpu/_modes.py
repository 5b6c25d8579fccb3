"""The eager mode and the matmul precision."""

import contextlib
import enum
from collections.abc import Iterator

from .. import _C, _settings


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


def parsed(mode: EagerMode | str) -> _C.Mode:
    if mode not in list(EagerMode):
        raise ValueError(f"{mode!r} is not an eager mode. Use one of: {', '.join(EagerMode)}.")
    return _C.Mode.__members__[mode]


@contextlib.contextmanager
def set_eager_mode(mode: EagerMode | str) -> Iterator[None]:
    """Runs all threads in this mode during a `with` block. For good, assign `eager_mode`."""
    with _settings.within(all_threads=True, mode=parsed(mode)):
        yield


@contextlib.contextmanager
def precision(mode: Precision) -> Iterator[None]:
    """Overrides `torch.get_float32_matmul_precision()` inside a `with` block, for its thread."""
    if not isinstance(mode, Precision):
        raise TypeError(f"{mode!r} is not one of torch.tpu.Precision's DEFAULT, HIGH and HIGHEST")
    with _settings.within(precision=_C.Precision.__members__[mode.name]):
        yield
