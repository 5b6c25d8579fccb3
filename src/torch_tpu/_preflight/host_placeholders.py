"""With shapes only, keeps the large CPU tensors that a script loads or copies out of memory.

Those that it computes are skipped in C++, by the dry run.
"""

import mmap
import os
import zipfile
from typing import Any

import torch

from .._patches.patch import wrap

LARGE_BYTES = 1 << 20
_MAP_NORESERVE = 0x4000


def install() -> None:
    torch.UntypedStorage.from_file = staticmethod(_mapped)  # type: ignore[method-assign]
    wrap(torch.serialization, "load", _load_by_mapping)
    torch.load = torch.serialization.load
    wrap(torch.TypedStorage, "_deepcopy", _copy_without_values)


def _mapped(filename: str, shared: bool = False, nbytes: int = 0) -> torch.UntypedStorage:
    """Unlike PyTorch's mapping, it may exceed the host's memory, and never writes to the file."""
    if nbytes == 0:
        return torch.UntypedStorage()
    with open(filename, "rb") as file:
        pages = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def _load_by_mapping(load: Any, f: Any, *arguments: Any, **options: Any) -> Any:
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    if isinstance(path, str | os.PathLike) and os.path.isfile(path):
        whole = path is f or f.tell() == 0
        if whole and os.path.getsize(path) >= LARGE_BYTES and zipfile.is_zipfile(path):
            f, options["mmap"] = path, True
    return load(f, *arguments, **options)


def _copy_without_values(copy: Any, self: torch.TypedStorage, memo: dict[str, Any]) -> Any:
    """`copy.deepcopy` copies a tensor as bytes, and the dry run skips only ops on floats."""
    storage = self._untyped_storage
    large = storage.device.type == "cpu" and storage.nbytes() >= LARGE_BYTES
    if large and self.dtype.is_floating_point:
        copies = memo.setdefault("torch", {})
        copies.setdefault(storage._cdata, torch.UntypedStorage(storage.nbytes()))
    return copy(self, memo)
