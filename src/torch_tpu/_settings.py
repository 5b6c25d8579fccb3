"""Settings that hold for all threads, and that a `with` block changes for a while."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from . import _C

T = TypeVar("T")


class Setting(Generic[T]):
    """With `cuts`, the ops recorded under one value are launched before the next applies."""

    def __init__(self, get: Callable[[], T], put: Callable[[T], None], cuts: bool = True) -> None:
        self._get, self._put, self._cuts = get, put, cuts
        self._lock = threading.RLock()
        # For each open block, oldest first: the value that it has to restore.
        self._outside: dict[object, T] = {}

    def assign(self, value: T) -> None:
        if value == self._get():
            return
        try:
            if self._cuts:
                _C.cut_for_settings()
        finally:
            # Also after Ctrl-C: the cut has fixed how those ops will run before it waits.
            self._put(value)

    def open(self, block: object, outside: T) -> None:
        with self._lock:
            self._outside[block] = outside

    def close(self, block: object) -> None:
        with self._lock:
            blocks = list(self._outside)
            later = blocks[blocks.index(block) + 1 :]
            outside = self._outside.pop(block)
            if later:
                # Another thread's block is still open, and will restore for both.
                self._outside[later[0]] = outside
                return
        self.assign(outside)

    @contextlib.contextmanager
    def within(self, value: T) -> Iterator[None]:
        block = object()
        self.open(block, self._get())
        try:
            self.assign(value)
            yield
        finally:
            self.close(block)
