"""Bad input ends a script with one line that says which and why."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NoReturn


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


@contextlib.contextmanager
def attempt(action: str) -> Iterator[None]:
    """For a call into a loader. Each library has exception types of its own for a bad file."""
    try:
        yield
    except Exception as error:
        fail(f"cannot {action}: {str(error).strip() or type(error).__name__}")
