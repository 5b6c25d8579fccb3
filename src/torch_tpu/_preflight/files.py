"""Keeps a script whose values are not real from changing any of the user's files."""

import builtins
import contextlib
import errno
import functools
import io
import os
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from _systole import cache

from .._patches.patch import after_import
from . import landlock, mounts
from .host_placeholders import LARGE_BYTES

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_lstat, _open = os.lstat, io.open
_MOST_LISTED = 5
_DOWNLOADERS = {"huggingface_hub.file_download", "huggingface_hub._snapshot_download", "torch.hub"}


def _exists(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return bool(_lstat(path))
    return False


def _caches() -> list[str]:
    """Where downloads and compiled programs go."""
    variables = os.environ
    base = variables.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = variables.get("HF_HOME") or f"{base}/huggingface"
    folders = [variables.get("HF_HUB_CACHE") or f"{hub}/hub", f"{hub}/xet", torch.hub.get_dir()]
    return [os.path.abspath(folder) for folder in (*folders, cache.folder()) if folder]


def _is_downloading() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") in _DOWNLOADERS for frame, _ in frames)


def _is_under(path: str, folders: list[str]) -> bool:
    return any(path == folder or path.startswith(folder + "/") for folder in folders)


def make_read_only(scratch: Path) -> None:
    """Has the kernel refuse writes to the user's files. It runs between fork and exec."""
    for folder in _caches():
        with contextlib.suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)
    # Data loaders share their batches through /dev/shm.
    free = [str(scratch), "/proc", "/dev", *_caches()]
    if not (landlock.write_only_under(free) or mounts.write_only_under(free)):
        raise PermissionError


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Unlike `patch.wrap`, it makes no function: a class that keeps `os.stat` would bind that."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(functools.partial(wrapper, original)))


class Overlay:
    """Sends writes to a mirror of the file system in `scratch`, where reads look first.

    That covers Python, `torch.save` and safetensors. The kernel refuses any other writer.
    """

    def __init__(self, scratch: Path) -> None:
        self.mirror, self.temporary = str(scratch / "files"), scratch / "tmp"
        self.free = [str(scratch), "/proc"]
        self.free += [str(path) for path in Path("/dev").iterdir() if path.name != "shm"]
        self.spared: dict[str, None] = {}
        self.caches = _caches()

    def install(self) -> None:
        self.temporary.mkdir()
        os.environ["TMPDIR"] = tempfile.tempdir = str(self.temporary)

        _wrap(io, "open", self._open)
        builtins.open = io.open
        _wrap(os, "open", self._open_descriptor)
        _wrap(os, "mkdir", self._mkdir)
        for name in ("stat", "lstat", "access", "listdir", "scandir"):
            _wrap(os, name, self._read)
        for name in ("remove", "unlink", "rmdir", "truncate", "chmod", "chown", "utime"):
            _wrap(os, name, self._change)
        for name in ("rename", "replace"):
            _wrap(os, name, self._rename)
        for name in ("link", "symlink"):
            _wrap(os, name, self._link)
        _wrap(torch.serialization, "save", self._save)
        torch.save = torch.serialization.save
        after_import("safetensors", lambda x: _wrap(x.safe_open, "__new__", self._open_tensors))
        after_import("safetensors.torch", lambda x: _wrap(x, "save_file", self._save_safetensors))

    def notes(self) -> list[str]:
        paths = [path.removeprefix(os.getcwd() + "/") for path in self.spared]
        more = len(paths) - _MOST_LISTED
        listed = ", ".join(paths[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
        note = f"Values here may be placeholders, so these were left as they were: {listed}."
        return [note] if paths else []

    def _mirrored(self, path: Any, dir_fd: int | None = None) -> str | None:
        """The path's place in the mirror, or None if the real one may be written."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        folder = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        whole = os.path.abspath(os.path.join(folder, os.fsdecode(path)))
        # Only a download may write to a cache: the script might save over a model in there.
        if _is_under(whole, self.free) or (_is_under(whole, self.caches) and _is_downloading()):
            return None
        return self.mirror + whole

    def _real(self, copy: str) -> str:
        return copy.removeprefix(self.mirror)

    def _for_reading(self, path: Any, dir_fd: int | None = None) -> Any:
        copy = self._mirrored(path, dir_fd)
        if copy is None or not _exists(copy):
            return path
        return path if os.path.isdir(copy) and _exists(self._real(copy)) else copy

    def _for_writing(self, path: Any, dir_fd: int | None = None, keep: bool = False) -> Any:
        if (copy := self._mirrored(path, dir_fd)) is None:
            return path
        real = self._real(copy)
        self.spared[real] = None
        if _exists(os.path.dirname(real)):
            os.makedirs(os.path.dirname(copy), exist_ok=True)
        if keep and not _exists(copy) and os.path.isfile(real):
            with _open(real, "rb") as old, _open(copy, "wb") as new:
                shutil.copyfileobj(old, new)
        return copy

    def _open(self, open: Any, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        # An opener calls os.open, which is redirected too.
        if options.get("opener") is None:
            writes = bool(set(mode) & set("wax+"))
            keep = "w" not in mode
            file = self._for_writing(file, keep=keep) if writes else self._for_reading(file)
        return open(file, mode, *rest, **options)

    def _open_descriptor(self, open: Any, path: Any, flags: int, *rest: Any, **options: Any) -> Any:
        if flags & _WRITING:
            path = self._for_writing(path, options.get("dir_fd"), keep=not flags & os.O_TRUNC)
        else:
            path = self._for_reading(path, options.get("dir_fd"))
        return open(path, flags, *rest, **options)

    def _mkdir(self, mkdir: Any, path: Any, *rest: Any, **options: Any) -> None:
        copy = self._mirrored(path, options.get("dir_fd"))
        if copy is not None and _exists(self._real(copy)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        mkdir(self._for_writing(path, options.get("dir_fd")), *rest, **options)

    def _read(self, read: Any, path: Any = None, *rest: Any, **options: Any) -> Any:
        return read(self._for_reading(path, options.get("dir_fd")), *rest, **options)

    def _change(self, change: Any, path: Any, *rest: Any, **options: Any) -> None:
        """Changes only what the script has made. For a real file it does nothing, and succeeds."""
        copy = self._mirrored(path, options.get("dir_fd"))
        if copy is None or self._for_reading(path, options.get("dir_fd")) == copy:
            change(copy or path, *rest, **options)
        elif _exists(self._real(copy)):
            self.spared[self._real(copy)] = None

    def _rename(self, rename: Any, src: Any, dst: Any, **options: Any) -> None:
        copy = self._mirrored(src, options.get("src_dir_fd"))
        dst = self._for_writing(dst, options.get("dst_dir_fd"))
        if copy is not None and _exists(self._real(copy)):
            self.spared[self._real(copy)] = None
        else:
            rename(copy or src, dst, **options)

    def _link(self, link: Any, src: Any, dst: Any, *rest: Any, **options: Any) -> None:
        """Makes none in the mirror, where it would lead a write back to a real file."""
        if self._mirrored(dst, options.get("dst_dir_fd", options.get("dir_fd"))) is None:
            link(src, dst, *rest, **options)

    def _save(self, save: Any, obj: Any, f: Any, *rest: Any, **options: Any) -> None:
        """Leaves the tensors' values out of a file, as holes that take no room."""
        in_memory = isinstance(f, io.BytesIO)
        with contextlib.nullcontext() if in_memory else torch.serialization.skip_data():
            save(obj, self._for_writing(f), *rest, **options)

    def _open_tensors(self, new: Any, cls: type, filename: Any, *rest: Any, **options: Any) -> Any:
        return new(cls, self._for_reading(filename), *rest, **options)

    def _save_safetensors(
        self, save: Any, tensors: dict[str, torch.Tensor], filename: Any, *rest: Any, **options: Any
    ) -> None:
        small = {name: tensor for name, tensor in tensors.items() if tensor.nbytes < LARGE_BYTES}
        save(small, self._for_writing(filename), *rest, **options)
