"""Runs clang-tidy on the files whose objects were built since they last passed."""

from __future__ import annotations

import json
import os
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
    command = ["clang-tidy", *quiet, "-p", str(build), entry["file"]]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main(build: Path) -> None:
    entries = json.loads((build / "compile_commands.json").read_text())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda entry: passes(build, entry), entries))
    sys.exit(0 if all(results) else f"clang-tidy rejected {results.count(False)} files")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
