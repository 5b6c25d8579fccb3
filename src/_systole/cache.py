"""Where the program cache is, and which files in it are ours."""

import contextlib
import os
import re
import stat
from pathlib import Path

from . import variables

# As the C++ `DiskCache` names them.
_OURS = re.compile(r"systole-[0-9a-f]{16}(\.program|-\w{6}\.partial)")


def folder() -> Path | None:
    """None if the cache is switched off."""
    if chosen := variables.CACHE_DIR.read():
        return None if chosen == "none" else Path(os.path.abspath(os.path.expanduser(chosen)))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "systole")
    return None


def entries(folder: Path) -> list[tuple[Path, int]]:
    """Our files and their sizes, the least recently used first."""
    found = []
    for path in folder.iterdir() if folder.exists() else ():
        # Another process may be evicting.
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                found.append((status.st_mtime_ns, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found)]


def prune(folder: Path, keep: int) -> int:
    """Removes the least recently used until at most `keep` bytes are left. Returns how many."""
    found = entries(folder)
    total, removed = sum(size for _, size in found), 0
    for path, size in found:
        if total > keep:
            path.unlink(missing_ok=True)
            total, removed = total - size, removed + 1
    return removed


def problem(folder: Path) -> str | None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    status = existing.stat()
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return f"{existing} is not a folder that can be written to. Set TORCH_TPU_CACHE_DIR."
    if existing == folder and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        return f"Other users can write to {folder}, so it is not used. Own it, with mode 700."
    return None
