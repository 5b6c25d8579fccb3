"""The generations of TPU, their slices, and which chips this host has."""

import math
from pathlib import Path
from typing import NamedTuple

_GOOGLE_VENDOR = "0x1ae0"
_PLANES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SOLIDS = (
    *("1x1x1", "2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8"),
    *("8x8x16", "8x16x16", "16x16x16"),
)


class Generation(NamedTuple):
    pci_device: str
    # libtpu names a slice by this and its number of cores, as in v5litepod-8.
    accelerator_type: str
    cores: int
    # Whether a slice's chips lie in a plane, and not in a block.
    is_flat: bool
    # What PJRT calls a device.
    kind: str
    # All of one device's HBM. libtpu keeps a little of it for itself.
    hbm_bytes: int
    # The slices that preflight can compile for.
    shapes: tuple[str, ...] = ()
    # A device's peak rates, from the table in JAX's `tpu_info.py`.
    bf16_flops_per_second: float = 0
    hbm_bytes_per_second: float = 0
    matrix_unit: int = 128
    # A job has a rank for each of these.
    devices_per_chip: int = 1


# fmt: off
GENERATIONS = {
    # Each of these chips is two devices, of which a rank uses the first.
    "v3": Generation("0x0027", "v3", 2, True, "TPU v3", 16 << 30),
    "v4": Generation("0x005e", "v4", 2, False, "TPU v4", 32 << 30, _SOLIDS, 275e12, 1.23e12),
    "v5e": Generation(
        "0x0063", "v5litepod", 1, True, "TPU v5 lite", 16 << 30, _PLANES, 197e12, 0.82e12
    ),
    "v5p": Generation(
        "0x0062", "v5p", 2, False, "TPU v5", 96 << 30, (*_SOLIDS, "16x16x24", "16x20x28"),
        459e12, 2.46e12,
    ),
    "v6e": Generation(
        "0x006f", "v6e", 1, True, "TPU v6 lite", 32 << 30, _PLANES, 920e12, 1.64e12, 256
    ),
    "tpu7x": Generation(
        "0x0076", "tpu7x", 2, False, "TPU7x", 96 << 30, (*_SOLIDS, "16x24x24"), 1155e12, 3.7e12,
        256, devices_per_chip=2,
    ),
}
# fmt: on


class Slice(NamedTuple):
    """Chips of one generation that are wired together, as `--target` names them."""

    generation: str
    shape: str

    @staticmethod
    def named(name: str) -> "Slice":
        lines = []
        for generation, facts in GENERATIONS.items():
            targets = {str(t): t for t in (Slice(generation, shape) for shape in facts.shapes)}
            if name in targets:
                return targets[name]
            if targets:
                lines.append("  " + " ".join(targets))
        valid = "\n".join(lines)
        raise ValueError(f"{name!r} is not a target. These are, as GENERATION-CHIPS:\n{valid}")

    def __str__(self) -> str:
        return f"{self.generation}-{self.chips}"

    @property
    def chips(self) -> int:
        return math.prod(map(int, self.shape.split("x")))

    @property
    def grid(self) -> tuple[int, ...]:
        """Of its devices: x, y and z, and then the cores of a chip that has several devices."""
        sides = (*map(int, self.shape.split("x")), 1)[:3]
        return (*sides, cores) if (cores := self.facts.devices_per_chip) > 1 else sides

    @property
    def chips_per_host(self) -> int:
        """As the cloud has them. A plane of eight is one host."""
        return 8 if self.facts.is_flat and self.chips == 8 else min(self.chips, 4)

    @property
    def facts(self) -> Generation:
        return GENERATIONS[self.generation]


def tpus_on_bus(
    bus: Path = Path("/sys/bus/pci/devices"), vfio: Path = Path("/dev/vfio")
) -> list[str]:
    """The generation of each TPU device on the PCI bus that this process may use."""
    names = {generation.pci_device: name for name, generation in GENERATIONS.items()}
    found = []
    for entry in bus.glob("*/vendor"):
        try:
            if entry.read_text().strip() == _GOOGLE_VENDOR:
                found.append((entry.parent, entry.with_name("device").read_text().strip()))
        except OSError:
            continue
    tpus = [(folder, names[device]) for folder, device in found if device in names]
    # A container sees the whole bus, but has nodes only for its own chips. Older chips use none.
    own = [
        name
        for folder, name in tpus
        if (vfio / (folder / "iommu_group").resolve().name).is_char_device()
    ]
    return own or [name for _, name in tpus]
