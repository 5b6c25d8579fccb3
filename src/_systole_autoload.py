"""Decides whether `import torch` loads the device.

It stands outside `torch_tpu`, because importing that package is how a user opts in, and because
Google's distribution overwrites a package of that name.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import warnings
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
GOOGLE_VENDOR = "0x1ae0"
TPU_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}


def tpus_on_bus(bus: Path = PCI_DEVICES) -> list[str]:
    """The generation of each TPU on the PCI bus."""
    found = []
    for entry in bus.glob("*/vendor"):
        try:
            if entry.read_text().strip() == GOOGLE_VENDOR:
                found.append(TPU_GENERATIONS.get(entry.with_name("device").read_text().strip()))
        except OSError:
            continue
    return [generation for generation in found if generation]


def refuse_googles_package() -> None:
    try:
        importlib.metadata.distribution("torch_tpu")
    except importlib.metadata.PackageNotFoundError:
        return
    raise ImportError(
        "Google's torch_tpu and Systole (torch-systole) are both installed, and they share the "
        "import name torch_tpu. Run `pip uninstall torch_tpu torch-systole`, then install one."
    )


def _other_accelerator() -> bool:
    import torch

    # Counting devices, unlike is_available(), leaves CUDA uninitialised and so safe to fork.
    return torch.cuda.device_count() > 0 or torch.xpu.device_count() > 0


def autoload() -> None:
    """The `torch.backends` entry point. An exception here would break `import torch`."""
    try:
        asked = os.environ.get("TORCH_TPU_PLATFORM", "")
        if asked == "none" or (not asked and _other_accelerator() and not tpus_on_bus()):
            return
        refuse_googles_package()
        importlib.import_module("torch_tpu")
    except Exception as error:
        message = f'The "tpu" device is not available. {error}'
        with warnings.catch_warnings():
            # Under `-W error` the warning would be raised out of `import torch`.
            warnings.simplefilter("always")
            warnings.warn(message, stacklevel=1)
