"""What libtpu says of a program on a slice, and what is known of a slice without it."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping

from _systole.chips import Slice

from .. import _C, _libtpu, _platform, _settings
from .._distributed.groups import Chip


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


def as_published(target: Slice) -> tuple[list[Chip], str, int]:
    """What `Libtpu.describe` gives, with the devices numbered along cores, x, y and then z."""
    x, y, z, cores = map(range, (*target.grid, 1)[:4])
    places = [[i, j, k, core] for k, j, i, core in itertools.product(z, y, x, cores)]
    return ranks_of(target, list(enumerate(places))), target.facts.kind, target.facts.hbm_bytes


def ranks_of(target: Slice, devices: list[Chip]) -> list[Chip]:
    """A script for one chip has no launcher, and uses its first device."""
    return sorted(devices)[: 1 if target.chips == 1 else None]


def library() -> str:
    _libtpu.check_version()
    try:
        return _platform.library_of("tpu")
    except ValueError:
        raise ValueError(
            f"Compiling for a TPU needs libtpu. Run `pip install '{_libtpu.REQUIREMENT}'`."
        ) from None


@functools.cache
def topology(target: Slice) -> _C.Topology:
    """Loads libtpu into this process, and keeps it from asking the cloud about the host."""
    os.environ.update(_libtpu.OFFLINE, TPU_LOG_DIR="disabled")
    _libtpu.set_flags()
    options: dict[str, str | list[int]] = {}
    if target.generation == "v4":
        # On a v4 host, PJRT joins a chip's two cores into one device.
        options["chip_config_name"] = "megacore"
    if target.chips == 1:
        options["chips_per_host_bounds"] = [1, 1, 1]
    return _C.Topology(library(), f"{target.generation}:{target.shape}", options)


def analyse(
    text: str,
    target: str = "v6e-1",
    options: Mapping[str, _settings.Option] | None = None,
    serialize: bool = False,
) -> Analysis:
    """Compiles StableHLO that was lowered for a TPU. Raises RuntimeError if libtpu refuses it."""
    chosen = _C.Target.named("tpu").options if options is None else dict(options)
    found = topology(Slice.named(target)).analyse(text, chosen, serialize)
    costs = found.pop("costs")
    # An op whose cost is unknown counts as -1.
    flops, accessed = (max(costs.get(name, 0.0), 0.0) for name in ("flops", "bytes accessed"))
    return Analysis(flops=flops, bytes_accessed=accessed, **found)
