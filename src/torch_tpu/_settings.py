"""All that the user can switch at run time, as one immutable value for each thread.

A thread's value is the one outside all `with` blocks, changed by each open block that it can see.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from . import _C

Option = bool | int | float | str


@dataclasses.dataclass(frozen=True)
class Settings:
    lowered_for: _C.Target
    xla_options: Mapping[str, Option]
    mode: _C.Mode = _C.Mode.fused
    check_nan: bool = True
    fallback: _C.FallbackPolicy = _C.FallbackPolicy.warn
    precision: _C.Precision | None = None
    dynamic_shapes: bool = True
    check_padding: bool = False

    @functools.cached_property
    def _variants(self) -> dict[str, Settings]:
        return {}

    def changed(self, name: str, value: object) -> Settings:
        """Remembers the latest for each name, since a server opens the same block at each step."""
        variant = self._variants.get(name)
        if variant is None or getattr(variant, name) is not value:
            changes: dict[str, Any] = {name: value}
            variant = self._variants[name] = dataclasses.replace(self, **changes)
        return variant

    @functools.cached_property
    def native(self) -> _C.Settings:
        return _C.Settings(
            self.mode,
            self.check_nan,
            self.fallback,
            self.precision,
            self.dynamic_shapes,
            self.check_padding,
            self.lowered_for,
            self.xla_options,
        )


@dataclasses.dataclass(eq=False)
class Block:
    """An open `with` block. Its thread, which includes that thread's backward, is None for all."""

    thread: int | None
    changes: dict[str, Any]


# When one of these changes, the ops before it are launched.
_cutting = operator.attrgetter("lowered_for", "xla_options", "mode", "dynamic_shapes")

_lock = threading.RLock()
_outside = Settings(_C.Target.named("cpu"), {})
_blocks: list[Block] = []
_by_thread: dict[int | None, Settings] = {None: _outside}
_C.publish_settings(_outside.native, {})


def current() -> Settings:
    by_thread = _by_thread
    return by_thread.get(_C.users_thread()) or by_thread[None]


def _seen_by(thread: int | None) -> Settings:
    settings = _outside
    for block in _blocks:
        if block.thread in (None, thread):
            for name, value in block.changes.items():
                settings = settings.changed(name, value)
    return settings


def _assign(name: str, value: object) -> None:
    global _outside
    seen = (block for block in _blocks if block.thread in (None, _C.users_thread()))
    if owners := [block for block in seen if name in block.changes]:
        owners[-1].changes[name] = value
    else:
        _outside = _outside.changed(name, value)


def update(
    assigned: Mapping[str, object], *, opening: Block | None = None, closing: Block | None = None
) -> None:
    """Makes all of these changes in one step."""
    global _by_thread
    before = current()
    with _lock:
        for name, value in assigned.items():
            _assign(name, value)
        if opening:
            _blocks.append(opening)
        while closing in _blocks:
            _blocks.remove(closing)
        threads = {block.thread for block in _blocks if block.thread is not None}
        _by_thread = {thread: _seen_by(thread) for thread in (None, *threads)}
        _C.publish_settings(_by_thread[None].native, {t: _by_thread[t].native for t in threads})
    # It comes last, since Ctrl-C may interrupt it. A tape keeps the settings that it began with.
    if _cutting(before) != _cutting(current()):
        _C.cut_for_settings()


def assign(**changes: object) -> None:
    """For all threads and for good, unless a block has changed that setting: then until it ends."""
    update(changes)


@contextlib.contextmanager
def within(*, all_threads: bool = False, **changes: Any) -> Iterator[None]:
    block = Block(None if all_threads else _C.users_thread(), changes)
    try:
        update({}, opening=block)
        yield
    finally:
        update({}, closing=block)
