"""XLA's options."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from _systole import variables

from . import _C
from ._settings import Setting

Option = bool | int | float | str

# Without these, XLA drops NaNs in `maximum` and skips the rounding to a 16-bit float.
_EXACT: dict[str, Option] = {
    "xla_cpu_enable_fast_min_max": False,
    "xla_allow_excess_precision": False,
}
_TUNED: dict[str, dict[str, Option]] = {
    # Barriers have to last: they steer fusion, and hide the zero of hlo/as_written.h from LLVM.
    "cpu": {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cse_barrier_expander"},
    "cuda": {"xla_gpu_enable_fast_min_max": False},
    "tpu": {},
}

_options: dict[str, Option] = {}


def default_options(target: _C.Target) -> dict[str, Option]:
    return _EXACT | _TUNED[target.name]


def initial_options(target: _C.Target) -> dict[str, Option]:
    _options.update(default_options(target))
    for name, value in variables.COMPILER_OPTIONS.read().items():
        _options[name] = _parsed(value)
    return dict(_options)


def cpu_options() -> dict[str, Option]:
    """The options with which the CPU plugin runs programs that were lowered for a TPU."""
    own = {k: v for k, v in _options.items() if k.startswith(("xla_cpu", "xla_backend"))}
    # Its library of bfloat16 products refuses some forms that only the CPU's lowerings avoid.
    return default_options(_C.Target.cpu) | {"xla_cpu_experimental_ynn_fusion_type": ""} | own


def retarget(target: _C.Target) -> None:
    """Lowers for the target, with its options, whichever plugin runs the programs."""
    _C.set_target(target)
    _options.clear()
    _replace(initial_options(target))


def _parsed(value: Option) -> Option:
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(value)
    return value


def option(name: str) -> Option | None:
    return _options.get(name)


def _checked(changes: Mapping[str, Option]) -> dict[str, Option]:
    options = _options | {name: _parsed(value) for name, value in changes.items()}
    _C.open()
    try:
        _C.check_compile_options(options)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"XLA does not accept the options {dict(changes)}: {error}") from None
    return options


def change(changes: Mapping[str, Option]) -> None:
    _setting.assign(_checked(changes))


def _put(options: dict[str, Option]) -> None:
    _C.set_compile_options(options)
    _options.clear()
    _options.update(options)


_setting = Setting(_options.copy, _put)


def _replace(options: Mapping[str, Option]) -> None:
    _C.cut_for_settings()
    _put(dict(options))


@contextlib.contextmanager
def custom_compiler_options(options: Mapping[str, Option]) -> Iterator[None]:
    """Compiles the ops inside with these XLA options, on top of those outside."""
    with _setting.within(_checked(options)):
        yield
