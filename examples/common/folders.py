"""The data files under a folder."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from .errors import attempt


def files_under(root: Path, suffixes: Collection[str]) -> list[Path]:
    """In order, whatever the case of the suffix. Hidden files and folders are other tools' own."""
    with attempt(f"read the folder {root}"):
        # A subfolder may be a link, which rglob follows only if it starts there.
        tops = sorted(root.iterdir())
        found = [
            file for top in tops for file in (sorted(top.rglob("*")) if top.is_dir() else [top])
        ]
    return [
        file
        for file in found
        if file.suffix.lower() in suffixes
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(root).parts)
    ]
