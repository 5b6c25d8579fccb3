"""Prints the tables of docs/preflight.md. With libtpu, each takes many minutes."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[1]
GENERATIONS = ["v4", "v5e", "v5p", "v6e", "tpu7x"]
# Each trains for two steps and then infers, as briefly as it can.
SMALL = ["--steps", "2", "--batch", "2", "--dtype", "bfloat16"]
EXAMPLES = {
    "mingpt": ["--sample", "2"],
    "llama": ["--sample", "2"],
    "qwen": ["--sample", "2"],
    "resnet": [],
    "dlrm": [],
    "unet": ["--sample", "2", "--sample-steps", "2"],
}


def preflight(target: str, *arguments: str) -> dict[str, Any]:
    """The report, with the CPU time of all its processes and the memory of the largest."""
    command = [sys.executable, "-m", "_systole.cli", "preflight", "--json", "--target", target]
    with subprocess.Popen([*command, *arguments], cwd=PROJECT, stdout=subprocess.PIPE) as child:
        assert child.stdout
        report: dict[str, Any] = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    if not report["no_compile"]:
        times = [round(program["compile_cpu_seconds"]) for program in report["programs"]]
        print(f"{target}: compiles took {times} s.", file=sys.stderr)
    for problem in report["problems"]:
        print(f"{target}: {problem}", file=sys.stderr)
    return report | {"cpu": usage.ru_utime + usage.ru_stime, "host": usage.ru_maxrss * 1024}


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def examples(names: list[str], flags: list[str]) -> None:
    row("Example", *(f"{generation}-1" for generation in GENERATIONS))
    row(*["---"] * (1 + len(GENERATIONS)))
    for name in names or EXAMPLES:
        script = f"examples/{name}/train.py", *SMALL, *EXAMPLES[name]
        reports = (preflight(f"{g}-1", *flags, *script) for g in GENERATIONS)
        row(name, *(f"{'pass' if r['passed'] else 'FAIL'}, {r['cpu']:.0f} s" for r in reports))


def llama(targets: list[str], flags: list[str]) -> None:
    work, time = "flops", "roofline_seconds"
    if "--no-compile" in flags:
        work, time = "product_flops", "product_seconds"
    costs = "Step: work", "From collectives", "Time bound", "Check: CPU time", "Host memory"
    row("Target", "Result", "Peak HBM", "Fullest launch", *costs)
    row(*["---"] * 9)
    for target in targets or ["v6e-8", "v6e-64", "v6e-256"]:
        report = preflight(target, *flags, "--steps", "2", "tools/llama_fsdp.py")
        memory, step = report["memory"], report["step_estimate"]
        row(
            target,
            "pass" if report["passed"] else "fail",
            f"{memory['peak_bytes'] / 2**30:.1f} of {gib(memory['capacity_bytes'])}",
            gib(memory["fullest_launch"]["hbm_bytes"]),
            step and f"{step[work] / 1e12:.0f} TFLOP",
            step and gib(step["collective_bytes"]),
            step and f"{step[time]:.2f} s",
            f"{report['cpu']:.0f} s",
            gib(report["host"]),
        )


def overlap(jobs: list[str], flags: list[str]) -> None:
    """A job is a size, a target and its ranks of tensor parallelism, with commas between."""
    waits = "Reads", "Launches with collectives"
    row(
        "Model",
        "Target",
        "Mesh",
        "Programs",
        "Launches",
        *waits,
        "Bytes beside products",
        "Peak HBM",
    )
    row(*["---"] * 9)
    for job in jobs or ["8b,v6e-8,2", "70b,v5p-256,4"]:
        size, target, tensor = job.split(",")
        script = "tools/llama_simple_fsdp.py", size, f"--tensor-parallel={tensor}"
        report = preflight(target, *flags, "--steps", "3", *script)
        memory, step = report["memory"], report["step_estimate"]
        share = step["collective_bytes_with_products"] / step["collective_bytes"]
        row(
            size,
            target,
            f"{report['target']['ranks'] // int(tensor)} x {tensor}",
            *(step[key] for key in ("programs", "launches", "host_reads")),
            step["launches_with_collectives"],
            f"{share:.1%} of {gib(step['collective_bytes'])}",
            f"{memory['peak_bytes'] / 2**30:.1f} of {gib(memory['capacity_bytes'])}",
        )


def main() -> None:
    tables = {"examples": examples, "llama": llama, "overlap": overlap}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=list(tables))
    parser.add_argument("rows", nargs="*", help="examples or targets; default: those of the docs")
    parser.add_argument("--no-compile", action="store_true", help="as preflight's flag")
    options = parser.parse_args()
    tables[options.table](options.rows, ["--shapes-only", *["--no-compile"] * options.no_compile])


if __name__ == "__main__":
    main()
