"""Keeps a function's programs the same at every call, so that none compiles after the warm-up."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from torch import Tensor

from .. import _C, _settings

_P = ParamSpec("_P")


def end_program() -> None:
    """Launches the ops that have been recorded, and does not wait for them."""
    _C.cut_for_settings()


def fixed(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Makes the function's programs depend only on its arguments' types and constants.

    They take in no op from before or after the call, and are never padded to bounds. An argument
    is donated only if the function writes to it, whether or not the caller keeps it.
    """

    @functools.wraps(function)
    def call(*arguments: _P.args, **constants: _P.kwargs) -> Tensor:
        end_program()
        with _settings.within(dynamic_shapes=False):
            result = function(*arguments, **constants)
            # While `arguments` still holds their buffers.
            end_program()
        return result

    return call
