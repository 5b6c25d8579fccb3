"""Finds the torch to build against, without importing it.

pip builds in an isolated environment, where asking for torch would fetch a second, possibly
different one. So the build looks through to the user's environment instead. CMake runs this file
as a script, and scikit-build-core loads it to pin the wheel's dependency on torch.
"""

from __future__ import annotations

import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

DEFAULT_TORCH = "torch==2.13.0"
OTHER_DEPENDENCIES = ["wrapt>=2", "xla-cpu-pjrt==0.0.1"]
_LOCATE = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def _interpreters() -> Iterator[tuple[str | None, Mapping[str, str]]]:
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    outside = {name: value for name, value in os.environ.items() if name not in isolation}
    if chosen := os.environ.get("TORCH_TPU_BUILD_PYTHON"):
        yield chosen, outside
        return
    yield sys.executable, os.environ
    yield sys.executable, outside
    if active := os.environ.get("VIRTUAL_ENV"):
        yield shutil.which("python", path=str(Path(active, "bin"))), outside


def find_torch() -> Path | None:
    for python, environment in _interpreters():
        if python is not None:
            command = [python, "-c", _LOCATE]
            found = subprocess.run(command, env=environment, capture_output=True, text=True)
            if found.returncode == 0:
                return Path(found.stdout.strip())
    return None


def version_of(torch: Path) -> str:
    """The release, less a local label such as +cpu: builds of one release share an ABI."""
    return str(runpy.run_path(str(torch / "version.py"))["__version__"]).partition("+")[0]


def get_requires_for_dynamic_metadata(_settings: Mapping[str, Any]) -> list[str]:
    return [] if find_torch() else [DEFAULT_TORCH]


def dynamic_metadata(_settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, Any]:
    torch = find_torch()
    pin = f"torch=={version_of(torch)}" if torch else DEFAULT_TORCH
    return {"dependencies": [pin, *OTHER_DEPENDENCIES]}


if __name__ == "__main__":
    location = find_torch()
    if location is None:
        sys.exit("No torch found. Install it, or set TORCH_TPU_BUILD_PYTHON to a Python with it.")
    print(location, version_of(location), sep=";", end="")
