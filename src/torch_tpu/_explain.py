"""Remembers why each program was needed and each graph cut, and at which of the user's lines."""

import collections
import contextlib
import dataclasses
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

from . import _C, _advice
from ._lines import Line, users_line

# This many programs for the same ops at one line are a storm.
STORM_SIZE = 20
# A model in Strict mode needs a small program for each of its shapes.
OP_STORM_SIZE = 64
# After these, a compile is announced on a terminal, and anywhere.
SLOW_COMPILE_SECONDS = 3.0
VERY_SLOW_COMPILE_SECONDS = 60.0
_WATCH_INTERVAL_SECONDS = 0.1
# The ways in which a tape departs from all recent ones, as in csrc/trace/departures.h.
_ANOTHER_OP, _ANOTHER_COMPUTATION = 1, 2
_MOST_LINES = 256

_FIRST = "the first of its kind"


@dataclasses.dataclass(frozen=True)
class _Program:
    number: int
    line: Line
    cut: str
    options: int
    ops: tuple[str, ...]
    digests: list[int]
    input_types: list[str]
    results: list[int]
    reason: str = ""
    kind: str = ""


_programs: collections.deque[_Program] = collections.deque(maxlen=200)
_cuts: collections.Counter[tuple[str, Line]] = collections.Counter()
_alike: collections.Counter[tuple[Line, tuple[str, ...]]] = collections.Counter()
_forbidders: list[None] = []
# By the way: where a tape last departed.
_departures: dict[int, Line] = {}
# The programs that may still be compiling, oldest first, with the time at which each was ordered.
_watched: collections.deque[tuple[_Program, float]] = collections.deque()
_watching = threading.Lock()
_storm_reported = threading.Event()
# How often each op has split a captured graph, because it needed a value on the host or the CPU.
capture_refusals: collections.Counter[str] = collections.Counter()


def _shared_start(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _difference(new: _Program, earlier: list[_Program]) -> tuple[str, str]:
    """The kind of change from the nearest earlier program, and its description."""

    def likeness(old: _Program) -> tuple[object, ...]:
        same = (old.ops == new.ops, old.digests == new.digests, old.input_types == new.input_types)
        return *same, _shared_start(old.ops, new.ops), old.line == new.line, old.number

    old = max(earlier, key=likeness, default=None)
    shared = _shared_start(old.ops, new.ops) if old else 0
    if old is None or shared == 0:
        return "ops", _FIRST
    since = f"in program {old.number}"
    if old.ops != new.ops:
        was, now = ((*program.ops, "the cut")[shared] for program in (old, new))
        return "ops", f"op {shared + 1} was {was} {since}, now {now}"
    for position, (was, now) in enumerate(zip(old.input_types, new.input_types, strict=False)):
        if was != now:
            return "shape", f"input {position + 1} was {was} {since}, now {now}"
    for position, op in enumerate(new.ops):
        if old.digests[position] != new.digests[position]:
            what = f"op {position + 1}, {op}, has other sizes or fixed arguments"
            return "argument", f"{what} than {since}"
    if old.options != new.options:
        return "other", f"the compiler options differ from those {since}"
    if old.results != new.results:
        return "other", f"other results are still in use than {since}"
    return (
        "other",
        f"its inputs are shared or overwritten otherwise than {since}, or it was evicted",
    )


def _storm_size(ops: tuple[str, ...]) -> int:
    return OP_STORM_SIZE if len(ops) <= 8 else STORM_SIZE


def before_compile(miss: _C.Miss) -> str:
    """Returns the user's line."""
    ops = tuple(map(sys.intern, miss.ops))
    details = miss.options, ops, miss.digests, miss.input_types, miss.results
    new, earlier = _Program(miss.number, users_line(), miss.cut, *details), list(_programs)
    if miss.number_changed:
        kind, reason = "other", "an offset or coefficient changed; from now on it is an operand"
    else:
        kind, reason = _difference(new, earlier)
    way = {"ops": _ANOTHER_OP, "other": 0}.get(kind, _ANOTHER_COMPUTATION) & miss.departures
    if way in _departures and reason != _FIRST:
        new = dataclasses.replace(new, line=_departures[way])
    if miss.unbounded:
        kind = "shape"
        reason = f"{miss.unbounded[0]} cannot be bounded, so it runs at each exact size"
    elif miss.bounded:
        reason += "; the sizes that vary are padded to these bounds, and it serves all below them"
    if _forbidders:
        raise RuntimeError(f"forbid_compiles(): {new.line} needs a new program: {reason}")
    _programs.append(new := dataclasses.replace(new, reason=reason, kind=kind))

    _alike[new.line, ops[:8]] += 1
    count = _alike[new.line, ops[:8]]
    if len(_alike) > 16 * _MOST_LINES:
        _alike.clear()
    if count >= _storm_size(ops) and not _storm_reported.is_set():
        _storm_reported.set()
        message = (
            f"XLA has compiled {count} similar programs for {new.line}. The latest because "
            f"{reason}. {_advice.FOR_COMPILES[kind]} torch.tpu.explain() lists them."
        )
        warnings.warn_explicit(message, UserWarning, new.line.file, new.line.number)
    _watched.append((new, time.monotonic()))
    if _watching.acquire(blocking=False):
        # Python 3.12 starts no thread for an exit handler.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_watch_compiles, name="tpu compiles", daemon=True).start()
    return str(new.line)


def _watch_compiles() -> None:
    """Names the line of a compile that takes long. It ends when none is left."""
    announced = None
    while _watched or _keeps_watching():
        count, stream = len(_watched), sys.stderr
        is_open = stream is not None and not stream.closed
        patience = (
            SLOW_COMPILE_SECONDS if is_open and stream.isatty() else VERY_SLOW_COMPILE_SECONDS
        )
        time.sleep(_WATCH_INTERVAL_SECONDS)
        compiled, is_busy = {record.number for record in _C.compile_log()}, _C.is_compiling()
        for _ in range(count):
            program, start = _watched[0]
            if is_busy and program.number not in compiled:
                if time.monotonic() - start < patience:
                    break
                # A line's programs compile side by side, and one message does for all.
                if is_open and announced != (announced := program.line):
                    with contextlib.suppress(ValueError, OSError):
                        print(
                            f"Systole: compiling a program for {program.line} ...",
                            file=stream,
                            flush=True,
                        )
            _watched.popleft()


def _keeps_watching() -> bool:
    """Gives up the watch, unless a program has come meanwhile."""
    _watching.release()
    return bool(_watched) and _watching.acquire(blocking=False)


def after_departure(ways: int) -> None:
    line = users_line()
    _departures.update({way: line for way in (_ANOTHER_OP, _ANOTHER_COMPUTATION) if way & ways})


def after_cut(cause: str) -> None:
    key = cause, users_line()
    if key in _cuts or len(_cuts) < _MOST_LINES:
        _cuts[key] += 1


@contextlib.contextmanager
def forbid_compiles() -> Iterator[None]:
    """Raises RuntimeError if the ops in a `with` block need a new program, even one on disk.

    The work is not lost: it runs when it is next needed outside the block.
    """
    _C.cut_for_settings()
    _forbidders.append(None)
    try:
        yield
        _C.cut_for_settings()
    finally:
        _forbidders.pop()


def metrics() -> dict[str, Any]:
    """Totals for the process. It waits for the compiles under way, and counts queued launches.

    `fallbacks` maps an op's name to how often it ran on the CPU. `splits` counts the programs that
    ran in halves because they did not compile or fit. `capture_refusals` maps an op's name to how
    often it split a compiled graph. `busy_seconds` is the time in which some launch was under way.
    """
    return _C.metrics() | {"capture_refusals": dict(capture_refusals)}


def _recompiles(records: dict[int, _C.Compiled]) -> Iterator[_advice.Recompiles]:
    """The similar programs of one line, where they are more than a model's layers explain."""
    alike = collections.defaultdict(list)
    for program in list(_programs):
        if (record := records.get(program.number)) and not record.from_disk:
            alike[program.line, program.ops[:8]].append(program)
    for (line, _), programs in alike.items():
        if len(programs) >= _storm_size(programs[-1].ops) / 4:
            seconds = sum(records[program.number].seconds for program in programs)
            yield _advice.Recompiles(line, len(programs), seconds, programs[-1].kind)


def explain() -> str:
    """Why the latest programs were compiled and graphs were cut, and what to change for speed."""
    _C.finish_compiles()
    records, lines = {record.number: record for record in _C.compile_log()}, []
    splits = _C.split_log()
    for program in list(_programs):
        if record := records.get(program.number):
            source = "loaded from disk" if record.from_disk else "compiled"
            names = list(dict.fromkeys(program.ops))
            lines += [
                f"program {program.number}, {source} in {record.seconds:.2f} s, at {program.line}",
                f"  why: {program.reason}",
                f"  cut by: {program.cut}",
                f"  {len(program.ops)} ops: {', '.join(names[:8])}{', ...' * (len(names) > 8)}",
            ]
            if split := splits.get(program.number):
                times = "once" if split.count == 1 else f"{split.count} times"
                lines.append(f"  split in halves {times}, because it could not run: {split.cause}")
    for cause, count in _C.cut_counts().items():
        lines += [f"{count} cuts by {cause}"] if count else []
        lines += [f"  {n} at {line}" for (kind, line), n in _cuts.most_common() if kind == cause]
    if not lines and not _C.costs().fallbacks:
        return "Nothing has run on the tpu device."
    return "\n".join([*lines, *_advice.advise(list(_recompiles(records)))])
