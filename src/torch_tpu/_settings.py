"""All that the user can switch at run time, as one immutable value for each thread.

A thread's value is the one outside all `with` blocks, changed by each open block that it can see.
"""

from __future__ import annotations

import contextlib
import dataclasses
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

    def native(self) -> _C.Settings:
        shapes = _C.DynamicShapes.check if self.check_padding else _C.DynamicShapes.on
        return _C.Settings(
            self.mode,
            self.check_nan,
            self.fallback,
            self.precision,
            shapes if self.dynamic_shapes else _C.DynamicShapes.off,
            self.lowered_for,
            self.xla_options,
        )


@dataclasses.dataclass(eq=False)
class Block:
    """An open `with` block. Its thread, which includes that thread's backward, is None for all."""

    thread: int | None
    changes: dict[str, Any]


# When one of these changes, the ops before it are launched.
_CUTTING = ("lowered_for", "xla_options", "mode", "dynamic_shapes")

_lock = threading.RLock()
_outside = Settings(_C.Target.named("cpu"), {})
_blocks: list[Block] = []
_by_thread: dict[int | None, Settings] = {None: _outside}
_C.publish_settings(_outside.native(), {})


def current() -> Settings:
    by_thread = _by_thread
    return by_thread.get(_C.users_thread()) or by_thread[None]


def _seen_by(thread: int | None) -> Settings:
    seen = (block for block in _blocks if block.thread in (None, thread))
    changes = {name: value for block in seen for name, value in block.changes.items()}
    return dataclasses.replace(_outside, **changes)


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    global _by_thread
    before = current()
    with _lock:
        yield
        threads = {block.thread for block in _blocks if block.thread is not None}
        _by_thread = {thread: _seen_by(thread) for thread in (None, *threads)}
        _C.publish_settings(_by_thread[None].native(), {t: _by_thread[t].native() for t in threads})
    # It comes last, since Ctrl-C may interrupt it. A tape keeps the settings that it began with.
    after = current()
    if any(getattr(before, name) != getattr(after, name) for name in _CUTTING):
        _C.cut_for_settings()


def _assign(changes: Mapping[str, Any]) -> None:
    global _outside
    seen = [block for block in _blocks if block.thread in (None, _C.users_thread())]
    for name, value in changes.items():
        if owners := [block for block in seen if name in block.changes]:
            owners[-1].changes[name] = value
        else:
            _outside = dataclasses.replace(_outside, **{name: value})


def assign(**changes: Any) -> None:
    """For all threads and for good, unless a block has changed that setting: then until it ends."""
    with _changing():
        _assign(changes)


def open_block(block: Block, **outside: Any) -> None:
    """`outside` is assigned in the same step."""
    with _changing():
        _assign(outside)
        _blocks.append(block)


def close_block(block: Block) -> None:
    with _changing():
        _blocks[:] = [other for other in _blocks if other is not block]


@contextlib.contextmanager
def within(*, all_threads: bool = False, **changes: Any) -> Iterator[None]:
    block = Block(None if all_threads else _C.users_thread(), changes)
    try:
        open_block(block)
        yield
    finally:
        close_block(block)
