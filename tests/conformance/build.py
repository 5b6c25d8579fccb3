"""Identifies all that an outcome depends on, so that no run takes over another build's."""

import hashlib
import importlib.metadata
import os
import subprocess
from pathlib import Path

import torch

import torch_tpu
from tests.environment import HAS_LIBTPU
from tests.support import PROJECT
from torch_tpu import _C

_PACKAGES = ("torch", "xla-cpu-pjrt", "libtpu", "jax", "jaxlib", "numpy", "scipy")
_VARIABLES = ("TORCH_TPU_", "XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_LIBRARY_PATH")


def _digest():
    """The tables are left out: they judge outcomes, and change none."""
    package, harness = Path(torch_tpu.__file__).parent, Path(__file__).parent
    files = [Path(_C.__file__), *package.rglob("*.py"), *package.parent.glob("_systole/*.py")]
    files += [*harness.glob("*.py"), *harness.parent.glob("*.py")]
    versions = [d.version for n in _PACKAGES for d in importlib.metadata.distributions(name=n)]
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    digest = hashlib.sha256(repr((versions, settings, HAS_LIBTPU)).encode())
    for path in sorted(files):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def describe_build(case_count):
    command = ["git", "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True).stdout.strip()
    return {
        "digest": _digest(),
        "commit": commit or "unknown",
        "torch": torch.__version__.partition("+")[0],
        "platform": os.environ.get("TORCH_TPU_PLATFORM"),
        "libtpu": HAS_LIBTPU,
        "cases": case_count,
    }
