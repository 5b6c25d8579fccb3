"""Compares the programs of this tree with those of a commit, byte for byte.

Each side runs its own `workloads.py` on its own build. The commit's recordings are kept.
"""

import argparse
import concurrent.futures
import difflib
import itertools
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
WORKLOADS = ["opinfos", "examples", "dynamic_shapes", "compiled_graphs", "collectives", "serving"]
TARGETS = ["cpu", "tpu"]
MOST_LINES_SHOWN = 40
# An editable install has a finder that comes before the path, and would give both sides one tree.
RECORD_IN_THIS_TREE = """
import importlib.util, pathlib, runpy, sys
sys.meta_path[:] = [f for f in sys.meta_path if not type(f).__name__.startswith("ScikitBuild")]
found = importlib.util.find_spec("torch_tpu").origin
assert pathlib.Path(found).parents[2] == pathlib.Path.cwd(), f"{found} is of another tree"
runpy.run_module("tests.replay.workloads", run_name="__main__")
"""


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    output = done.stdout.decode(errors="replace")
    if done.returncode != 0:
        sys.exit(f"{output[-4000:]}\n`{' '.join(map(str, command))}` failed.")
    return output.strip()


def check_out(commit, folder, jobs):
    """Builds the commit in the folder, unless that has been done."""
    if not (folder / "built").exists():
        folder.mkdir(parents=True, exist_ok=True)
        run("git", "archive", "--output", folder / "source.tar", commit, cwd=PROJECT)
        run("tar", "-xf", "source.tar", cwd=folder)
        if not (folder / "tests/replay").exists():
            sys.exit(f"{commit} has no tests/replay. Compare with a later commit.")
        python = f"-DPython_EXECUTABLE={sys.executable}"
        run("cmake", "-B", "build", "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", python, cwd=folder)
        run("cmake", "--build", "build", "-j", jobs, cwd=folder)
        run("cmake", "--install", "build", "--prefix", "src", cwd=folder)
        (folder / "built").touch()


def declare_entry_points(tree, folder):
    """On the path, these hide the installed ones, which may name modules that the tree lacks."""
    groups = tomllib.loads((tree / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    distribution = folder / "torch_systole-0.dist-info"
    distribution.mkdir(parents=True, exist_ok=True)
    (distribution / "METADATA").write_text("Name: torch-systole\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text("\n".join(lines))


def record(tree, workload, target, path):
    ours = ("TORCH_TPU_", "XLA_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(tree / "src"), str(path.parent)]),
        "PYTHONHASHSEED": "0",
        "TORCH_TPU_PLATFORM": "cpu",
        "TORCH_TPU_CACHE_DIR": "none",
    }
    run(
        sys.executable, "-c", RECORD_IN_THIS_TREE, workload, target, path, cwd=tree, env=environment
    )


def differences(theirs, ours):
    """Lines that say how two recordings differ. None if they are equal."""
    pairs = itertools.zip_longest(theirs["programs"], ours["programs"], fillvalue="")
    changed = [(number, old, new) for number, (old, new) in enumerate(pairs, 1) if old != new]
    if not changed:
        return [] if theirs["launches"] == ours["launches"] else ["The launches differ."]
    number, old, new = changed[0]
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), "then", "now", lineterm="")
    return [
        f"{len(changed)} programs differ. The first is number {number}:",
        *itertools.islice(lines, MOST_LINES_SHOWN),
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=", ".join(WORKLOADS))
    parser.add_argument("--against", default="HEAD", help="the commit")
    parser.add_argument("--folder", type=Path, default=PROJECT / "build/replay")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(unknown)}. Choose from {WORKLOADS}")
    revision = ["--verify", "--end-of-options", options.against + "^{commit}"]
    commit = run("git", "rev-parse", *revision, cwd=PROJECT)
    then, now = options.folder.resolve() / commit, options.folder.resolve() / "now"
    check_out(commit, then, options.jobs)
    declare_entry_points(then, then)
    declare_entry_points(PROJECT, now)

    def compare(case):
        name = "{}-{}.json".format(*case)
        if not (then / name).exists():
            record(then, *case, then / name)
        record(PROJECT, *case, now / name)
        theirs, ours = (json.loads((folder / name).read_text()) for folder in (then, now))
        lines = differences(theirs, ours)
        verdict = "\n".join(lines) or f"{len(ours['programs'])} programs, all equal"
        print("{} for the {}:".format(*case), verdict, flush=True)
        return not lines

    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        equal = list(pool.map(compare, itertools.product(options.workloads, TARGETS)))
    sys.exit(0 if all(equal) else 1)


if __name__ == "__main__":
    main()
