"""The slices that can be compiled for, and what libtpu says of a program on one."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Mapping

from .. import _C, _compiler, _platform

_PLANES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SOLIDS = (
    *("1x1x1", "2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8"),
    *("8x8x16", "8x16x16", "16x16x16"),
)


@dataclasses.dataclass(frozen=True)
class Generation:
    """The rates are a device's peaks, from the table in JAX's `tpu_info.py`."""

    shapes: tuple[str, ...]
    bf16_flops_per_second: float
    hbm_bytes_per_second: float
    matrix_unit: int = 128


GENERATIONS = {
    "v4": Generation(_SOLIDS, 275e12, 1.23e12),
    "v5e": Generation(_PLANES, 197e12, 0.82e12),
    "v5p": Generation((*_SOLIDS, "16x16x24", "16x20x28"), 459e12, 2.46e12),
    "v6e": Generation(_PLANES, 920e12, 1.64e12, 256),
    # Each of these chips is two devices.
    "tpu7x": Generation((*_SOLIDS, "16x24x24"), 1155e12, 3.7e12, 256),
}


@dataclasses.dataclass(frozen=True)
class Target:
    generation: str
    shape: str

    @staticmethod
    def named(name: str) -> Target:
        lines = []
        for generation, facts in GENERATIONS.items():
            targets = {str(t): t for t in (Target(generation, shape) for shape in facts.shapes)}
            if name in targets:
                return targets[name]
            lines.append("  " + " ".join(targets))
        valid = "\n".join(lines)
        raise ValueError(f"{name!r} is not a target. These are, as GENERATION-CHIPS:\n{valid}")

    def __str__(self) -> str:
        return f"{self.generation}-{self.chips}"

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.shape.split("x")))

    @property
    def facts(self) -> Generation:
        return GENERATIONS[self.generation]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Memory is in bytes, with the padding to tiles. The costs count a loop's body once."""

    arguments: int
    outputs: int
    aliased: int
    scratch: int
    code: int
    flops: float
    bytes_accessed: float
    executable: bytes = dataclasses.field(repr=False)

    @property
    def data(self) -> int:
        return self.arguments + self.outputs - self.aliased + self.scratch


def library() -> str:
    try:
        return _platform.library_of("tpu")
    except ValueError:
        raise ValueError(
            "Compiling for a TPU needs libtpu. Run `pip install 'libtpu>=0.0.42'`."
        ) from None


@functools.cache
def topology(target: Target) -> _C.Topology:
    """Loads libtpu into this process, and keeps it from asking the cloud about the host."""
    os.environ.update(_platform.OFFLINE_LIBTPU, TPU_LOG_DIR="disabled")
    # On a v4 host, PJRT joins a chip's two cores into one device.
    options: dict[str, _compiler.Option] = (
        {"chip_config_name": "megacore"} if target.generation == "v4" else {}
    )
    name = f"{target.generation}:{target.shape}"
    return _C.Topology(library(), name, options, [1, 1, 1] if target.chips == 1 else [])


def analyse(
    text: str,
    target: str = "v6e-1",
    options: Mapping[str, _compiler.Option] | None = None,
    serialize: bool = False,
) -> Analysis:
    """Compiles StableHLO that was lowered for a TPU. Raises RuntimeError if libtpu refuses it."""
    chosen = _compiler.default_options(_C.Target.tpu) if options is None else dict(options)
    found = topology(Target.named(target)).analyse(text, chosen, serialize)
    costs = found.pop("costs")
    # An op whose cost is unknown counts as -1.
    flops, accessed = (max(costs.get(name, 0.0), 0.0) for name in ("flops", "bytes accessed"))
    return Analysis(flops=flops, bytes_accessed=accessed, **found)
