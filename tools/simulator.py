"""Holds, delays, fails and counts the simulated TPU's work, for tests and benchmarks.

It works before the device opens and after, and from any thread. docs/simulated-tpu.md has examples.
"""

import contextlib
import ctypes
import importlib.util
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64
from pathlib import Path

KINDS = ("compile", "launch", "upload", "download")
# The calls that can fail through their event and their results.
LATE_CALLS = (
    "LoadedExecutable_Execute",
    "Client_BufferFromHostBuffer",
    "Buffer_ToHostBuffer",
    "Buffer_CopyToDevice",
)
TOTALS = (
    "failures",
    "busy_nanoseconds",
    "compile_nanoseconds",
    "compiling_nanoseconds",
    "round_trips",
    "downloads_begun",
)
DEADLINE_SECONDS = 120


def _installed(package: str, file: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec and spec.submodule_search_locations, f"{package} is not installed"
    return Path(spec.submodule_search_locations[0], file)


LIBRARY = _installed("torch_tpu", "simulator.pjrt.so")
CPU_LIBRARY = _installed("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so")


def _load() -> ctypes.CDLL:
    """The copy that TORCH_TPU_PLATFORM names, if it names one, and else the installed library."""
    chosen = Path(os.environ.get("TORCH_TPU_PLATFORM", ""))
    is_copy = chosen.is_file() and chosen.read_bytes() == LIBRARY.read_bytes()
    library = ctypes.CDLL(str(chosen.resolve() if is_copy else LIBRARY))
    library.simulator_calls.restype = c_char_p
    library.simulator_count.restype = c_int64
    library.simulator_wrap(os.fsencode(CPU_LIBRARY))
    return library


_library = _load()
CALLS: tuple[str, ...] = tuple(_library.simulator_calls().decode().split())


def _one_of(name: str, names: Collection[str]) -> bytes:
    if name not in names:
        raise ValueError(f"{name!r} is not one of {', '.join(names)}")
    return name.encode()


@contextlib.contextmanager
def _holding(name: bytes) -> Iterator[None]:
    _library.simulator_hold(name, c_int(1))
    try:
        yield
    finally:
        _library.simulator_hold(name, c_int(-1))


def held(kind: str) -> AbstractContextManager[None]:
    """Inside, work of this kind starts but does not finish."""
    return _holding(_one_of(kind, KINDS))


def blocked(call: str) -> AbstractContextManager[None]:
    """Inside, this PJRT call is counted and then blocks."""
    return _holding(_one_of(call, CALLS))


def delay(kind: str, seconds: float, seed: int | None = None) -> None:
    """Each later piece of such work takes this long, or with a seed a random time up to that."""
    if not 0 <= seconds <= 1e6:
        raise ValueError(f"A delay is from 0 to a million seconds, and not {seconds}")
    _library.simulator_delay(
        _one_of(kind, KINDS), c_double(seconds), c_bool(seed is not None), c_int64(seed or 0)
    )


def fail(
    call: str, after: int = 0, times: int = 1, late: bool = False, out_of_memory: bool = False
) -> None:
    """Lets `after` such calls pass, and fails the next `times`: at once, or through the event."""
    if after < 0 or times < 0:
        raise ValueError(f"after={after} and times={times} cannot be negative")
    name = _one_of(call, LATE_CALLS if late else CALLS)
    _library.simulator_fail(
        name, c_int64(after), c_int64(times), c_bool(late), c_bool(out_of_memory)
    )


def _count(name: str, least: int, seconds: float) -> int:
    known = _one_of(name, CALLS + TOTALS)
    return int(_library.simulator_count(known, c_int64(least), c_double(seconds)))


def count(name: str) -> int:
    """How many calls of this name have begun in this process, or one of TOTALS."""
    return _count(name, 0, 0)


def wait_for(name: str, count: int) -> None:
    if (reached := _count(name, count, DEADLINE_SECONDS)) < count:
        raise TimeoutError(f"{name} is {reached} after {DEADLINE_SECONDS} s, and not {count}")


def set_capacity(bytes: int) -> None:
    """Of each device's HBM."""
    if bytes < 0:
        raise ValueError(f"A capacity cannot be {bytes} bytes")
    _library.simulator_set_capacity(c_int64(bytes))


def set_patience(seconds: float) -> None:
    """How long a launch waits for the other chips that its program is assigned to."""
    if not 0 <= seconds <= 1e6:
        raise ValueError(f"Patience is from 0 to a million seconds, and not {seconds}")
    _library.simulator_set_patience(c_double(seconds))


def overrun_structs(overrun: bool) -> None:
    """Device_MemoryStats then writes 8 bytes past its arguments, as a newer plugin does."""
    _library.simulator_overrun_structs(c_bool(overrun))


def corrupt_downloads() -> None:
    """Each later download has one wrong bit, in its last byte, and reports no error."""
    _library.simulator_corrupt_downloads()


def repeat_results() -> None:
    """Each program computes once more, and then repeats those results. No reset ends it."""
    _library.simulator_repeat_results()


def abort(call: str) -> None:
    """The next such call aborts the process, as a failed check inside libtpu does."""
    _library.simulator_abort(_one_of(call, CALLS))


def reset() -> None:
    """Ends all that the other controls began, and restores the capacity. Counts go on."""
    _library.simulator_reset()


def copy_as_unknown_plugin(folder: Path) -> Path:
    """Returns a path for TORCH_TPU_PLATFORM, in a process that imports this module.

    That plugin calls itself "cpu", and has neither a TPU's rules nor memory statistics, as a third
    party's thin wrapper of the CPU plugin would.
    """
    return Path(shutil.copy(LIBRARY, folder / "wrapper.so"))
