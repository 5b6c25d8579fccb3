"""Runs clang-tidy on the files whose objects were built since they last passed."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIGURATION = Path(__file__).resolve().parents[1] / ".clang-tidy"


def passes(build: Path, entry: dict[str, str]) -> bool:
    built = build / entry["output"]
    stamp = built.with_suffix(".tidy")
    newest = max(built.stat().st_mtime, CONFIGURATION.stat().st_mtime)
    if stamp.exists() and stamp.stat().st_mtime > newest:
        return True
    # GCC 12's own std::stable_sort calls a deprecated function.
    quiet = ["--quiet", "--extra-arg=-Wno-deprecated-declarations"]
    command = ["clang-tidy", *quiet, "-p", str(build / "tidy"), entry["file"]]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def without_precompiled_headers(entries: list[dict[str, str]]) -> list[dict[str, str]]:
    """clang cannot read GCC's. A file that lacks an include of its own then fails here."""
    flags = re.compile(r" -Winvalid-pch| -include \S*cmake_pch\.hxx")
    return [
        entry | {"command": flags.sub("", entry["command"])}
        for entry in entries
        if "cmake_pch" not in entry["file"]
    ]


def main(build: Path) -> None:
    entries = without_precompiled_headers(json.loads((build / "compile_commands.json").read_text()))
    (build / "tidy").mkdir(exist_ok=True)
    (build / "tidy" / "compile_commands.json").write_text(json.dumps(entries))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda entry: passes(build, entry), entries))
    sys.exit(0 if all(results) else f"clang-tidy rejected {results.count(False)} files")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
