"""What the device has done, and why."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import _C, _compile, _explain


def metrics() -> dict[str, Any]:
    """Totals for the process.

    `fallbacks` maps an op's name to how often it ran on the CPU. `splits` counts the programs that
    ran in halves because they did not compile or fit. `capture_refusals` maps an op's name to how
    often it split a compiled graph.
    """
    return _C.metrics() | {"capture_refusals": dict(_compile.capture_refusals)}


def explain() -> str:
    """Why each of the latest programs was compiled, and why graphs were cut."""
    return _explain.report()


@contextlib.contextmanager
def forbid_compiles() -> Iterator[None]:
    """Raises RuntimeError if the ops in a `with` block need a new program, even one on disk.

    The work is not lost: it runs when it is next needed outside the block.
    """
    _C.cut_for_settings()
    with _explain.forbidding():
        yield
        _C.cut_for_settings()
