"""TPU executables in one file, each with its key in the disk cache."""

import importlib.metadata
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from _systole import cache, variables
from _systole.chips import Slice, tpus_on_bus

from .. import _C, __version__
from . import targets

FORMAT, VERSION = "systole bundle", 1
_MANIFEST, _MOST_MANIFEST_BYTES = "manifest.json", 1 << 16
_FIELDS = {"target": str, "libtpu": str, "libtpu_digest": str, "flags": dict, "programs": int}
_AGAIN = "Make it again with `torch-tpu preflight --bundle`"


def _libtpu_name() -> str:
    return variables.LIBTPU.read() or importlib.metadata.version("libtpu")


def _flags() -> dict[str, str]:
    return {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}


def write(file: IO[bytes], target: Slice, executables: Mapping[bytes, bytes]) -> None:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "systole": __version__,
        "target": str(target),
        "libtpu": _libtpu_name(),
        "libtpu_digest": _C.library_digest(targets.library()),
        "flags": _flags(),
        "programs": len(executables),
    }
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=2))
        for number, (key, executable) in enumerate(executables.items()):
            archive.writestr(f"{number}.key", key)
            archive.writestr(f"{number}.executable", executable)


def _manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    with archive.open(_MANIFEST) as file:
        manifest = json.loads(file.read(_MOST_MANIFEST_BYTES))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise zipfile.BadZipFile("its manifest is of another format")
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"The bundle has format version {manifest.get('version')!r}, and this Systole reads "
            f"version {VERSION}. {_AGAIN}."
        )
    for name, kind in _FIELDS.items():
        if not isinstance(manifest.get(name), kind):
            raise zipfile.BadZipFile(f"its manifest has no valid {name}")
    return manifest


def _check_host(manifest: dict[str, Any], wanted: Slice | None) -> None:
    made_for = manifest["target"]
    if wanted and made_for != str(wanted):
        raise ValueError(f"The bundle is for {made_for!r}, not {wanted}. {_AGAIN} for {wanted}.")
    chips = tpus_on_bus()
    if chips and made_for.partition("-")[0] != chips[0]:
        raise ValueError(
            f"The bundle is for {made_for!r}, and this host has {chips[0]} chips. {_AGAIN}."
        )
    if manifest["libtpu_digest"] != _C.library_digest(targets.library()):
        raise ValueError(
            f"The bundle is for another libtpu, {manifest['libtpu']!r}, than this host's, "
            f"{_libtpu_name()!r}. Install that one, or make the bundle with this one."
        )


def _entries(archive: zipfile.ZipFile, count: int) -> Iterator[tuple[bytes, bytes]]:
    """No name in the archive is ever a path: the cache names an entry by its key's hash."""
    for number in range(count):
        yield archive.read(f"{number}.key"), archive.read(f"{number}.executable")


def _check_size(archive: zipfile.ZipFile, limit: int) -> None:
    sizes = [member.file_size for member in archive.infolist()]
    # The cache takes no entry over half of its limit, and evicts down to seven eighths.
    if 8 * sum(sizes) > 7 * limit or 2 * max(sizes) > limit:
        raise ValueError(
            f"The bundle holds {sum(sizes)} bytes, too many for a cache of {limit}. "
            "Raise TORCH_TPU_CACHE_SIZE."
        )


def _store(archive: zipfile.ZipFile, count: int, folder: Path, limit: int) -> None:
    on_disk, keys = _C.DiskCache(os.fsencode(folder), limit), []
    for key, executable in _entries(archive, count):
        on_disk.store(key, executable)
        keys.append(key)
    if missing := sum(not on_disk.has(key) for key in keys):
        raise ValueError(f"{missing} of {count} programs could not be written to {folder}.")


def load(path: str, target: str | None) -> dict[str, Any]:
    """Fills the cache, once all of the bundle is checked. Raises ValueError with the reason."""
    wanted = Slice.named(target) if target is not None else None
    if (folder := cache.folder()) is None:
        raise ValueError("The cache is switched off. Set TORCH_TPU_CACHE_DIR to a folder.")
    if problem := cache.problem(folder):
        raise ValueError(problem)
    limit = variables.CACHE_SIZE.read()
    damage = (zipfile.BadZipFile, zlib.error, json.JSONDecodeError, UnicodeError, KeyError)
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            manifest = _manifest(archive)
            _check_host(manifest, wanted)
            _check_size(archive, limit)
            # Reading verifies the checksums.
            count = sum(1 for _ in _entries(archive, manifest["programs"]))
        except (*damage, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged or is no bundle ({error}). {_AGAIN}.") from None
        _store(archive, count, folder, limit)
    notes = [
        f"The programs are found only while {name} is {value!r}."
        for name, value in manifest["flags"].items()
        if value != _flags().get(name)
    ]
    if manifest.get("systole") != __version__:
        notes.append("Another version of Systole made it, whose programs may differ.")
    return {"folder": str(folder), "target": manifest["target"], "imported": count, "notes": notes}
