"""Systole's environment variables. A test holds the table in docs/reference.md to this one."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Variable(Generic[T]):
    """An empty variable counts as unset. `parse` raises ValueError for a text not in `values`."""

    name: str
    values: str
    default: str
    parse: Callable[[str], T]
    meaning: str

    def is_set(self) -> bool:
        return bool(os.environ.get(self.name))

    def read(self, environment: Mapping[str, str] | None = None) -> T:
        text = (os.environ if environment is None else environment).get(self.name) or self.default
        try:
            return self.parse(text)
        except ValueError:
            raise ValueError(f"{self.name} cannot be {text!r}. It takes {self.values}.") from None


def _choice(name: str, choices: list[str], default: str, meaning: str) -> Variable[str]:
    values = "one of " + ", ".join(choices)
    return Variable(name, values, default, lambda text: choices[choices.index(text)], meaning)


def _flag(name: str, default: str, meaning: str) -> Variable[bool]:
    return Variable(name, "0 or 1", default, lambda text: bool(["0", "1"].index(text)), meaning)


def _number(name: str, least: int, most: int, default: str, meaning: str) -> Variable[int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ValueError(text)
        return int(text)

    return Variable(name, f"a number from {least} to {most}", default, parse, meaning)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.upper(), re.ASCII)
    if not match:
        raise ValueError(text)
    return min(int(float(match[1]) * 2 ** (10 * " KMGT".index(match[2] or " "))), 2**62)


def _grid(text: str) -> tuple[int, int, int] | None:
    if not text:
        return None
    # A fourth number counts a chip's cores, which its generation tells us.
    if not (
        sides := re.fullmatch(r"([1-9]\d*)[x,]([1-9]\d*)(?:[x,]([1-9]\d*)(?:[x,][12])?)?", text)
    ):
        raise ValueError(text)
    return int(sides[1]), int(sides[2]), int(sides[3] or 1)


def _threads(text: str) -> int | None:
    if not text:
        return None
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(text)
    return min(int(text), 1024)


def _options(text: str) -> dict[str, str]:
    entries = [entry.partition("=") for entry in text.split()]
    if not all(name and equals for name, equals, _ in entries):
        raise ValueError(text)
    return {name: value for name, _, value in entries}


PLATFORM = Variable(
    "TORCH_TPU_PLATFORM",
    "tpu, cpu, cuda, none, simulated, simulated:v6e-4 or the like, or the path of a PJRT plugin",
    "",
    str,
    "The plugin. Unset: a TPU if the PCI bus shows one, else the CPU plugin",
)
LIBTPU = Variable("TPU_LIBRARY_PATH", "a path", "", str, "Another libtpu")
CPU_DEVICES = _number(
    "TORCH_TPU_CPU_DEVICES",
    1,
    64,
    "1",
    "How many devices the CPU plugin has. Under `torchrun`, one for each of the host's ranks",
)
CPU_KERNELS = _flag(
    "TORCH_TPU_CPU_KERNELS",
    "1",
    "0 keeps the CPU plugin to its own code, without [our kernels](architecture.md#cpu-kernels)",
)
EAGER_MODE = _choice(
    "TORCH_TPU_EAGER_MODE", ["debug", "strict", "fused"], "fused", "The [eager mode](#eager-modes)"
)
LAUNCH_BLOCKING = _flag(
    "TORCH_TPU_LAUNCH_BLOCKING", "0", "Google's name: 1 means Debug, unless the eager mode is set"
)
DEFER_AND_FUSE = _flag(
    "TORCH_TPU_DEFER_AND_FUSE", "1", "Google's name: 0 means Strict, unless the eager mode is set"
)
CHECK_NAN = _flag("TORCH_TPU_CHECK_NAN", "1", "0 switches off Debug's NaN check")
FALLBACK = _choice(
    "TORCH_TPU_FALLBACK",
    ["warn", "error", "silent"],
    "warn",
    "For an op that has to run on the CPU. A warning comes once for each op",
)
DYNAMIC_SHAPES = _flag("TORCH_TPU_DYNAMIC_SHAPES", "1", "0 compiles each size exactly")
CHECK_PADDING = _flag(
    "TORCH_TPU_CHECK_PADDING",
    "0",
    "1 fills [padding](dynamic-shapes.md#control) with NaNs, to check it",
)
COMPILER_OPTIONS = Variable(
    "TORCH_TPU_COMPILER_OPTIONS", "name=value, with spaces between", "", _options, "XLA's options"
)
CLIENT_OPTIONS = Variable(
    "TORCH_TPU_CLIENT_OPTIONS",
    "name=value, with spaces between",
    "",
    _options,
    "The options with which the plugin is opened, such as `memory_fraction=0.5` for CUDA",
)
COMPILE_THREADS = Variable(
    "TORCH_TPU_COMPILE_THREADS",
    "a positive number",
    "",
    _threads,
    "How many programs compile at once, up to 1,024. Unset: this rank's share of the cor"
    "es, but at most one for each 2 GiB of its share of memory, and at most 32",
)
CACHE_DIR = Variable(
    "TORCH_TPU_CACHE_DIR",
    "a folder, or none",
    "",
    str,
    "The [disk cache](compilation.md#the-disk-cache). Unset: `systole` in the user's cache folder",
)
CACHE_SIZE = Variable(
    "TORCH_TPU_CACHE_SIZE", "a size, such as 500M", "2G", size, "The disk cache's limit"
)
DUMP_DIR = Variable(
    "TORCH_TPU_DUMP_DIR", "a folder", "", str, "Where to write the StableHLO text of each program"
)
SKIP_PATCHES = Variable(
    "TORCH_TPU_SKIP_PATCHES",
    "names, with commas between",
    "",
    lambda text: text.replace(",", " ").split(),
    "The [patches](#patches) to leave off",
)
FUSE_COLLECTIVES = _flag(
    "TORCH_TPU_FUSE_COLLECTIVES",
    "1",
    "0 keeps collectives out of [compiled graphs' programs](distributed.md#compiled-graphs)",
)
TOPOLOGY = Variable(
    "TORCH_TPU_TOPOLOGY",
    "a shape of chips, such as 4x4 or 2,2,4",
    "",
    _grid,
    "The slice that a job on several hosts is [launched](distributed.md#launching) on",
)
BASE_PORT = _number(
    "TORCH_TPU_BASE_PORT", 0, 65535, "8476", "The first of libtpu's ports, which takes one a rank"
)


def is_simulated() -> bool:
    return PLATFORM.read().partition(":")[0] == "simulated"
