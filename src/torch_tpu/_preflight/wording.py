"""The report in words and tables, and its form on a terminal."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .report import Report, size

DISCLAIMER = "libtpu compiled the programs, and no TPU ran them. Times and costs are estimates."
_MOST_ROWS = 8


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def seconds(value: float) -> str:
    scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
    return f"{value * scale:.4g} {unit}"


def flops(value: float) -> str:
    power = next((power for power in (5, 4, 3, 2, 1) if value >= 1000**power), 0)
    return f"{value / 1000**power:.3g} {' kMGTP'[power].strip()}FLOP"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('h') else 's'}"


def headline(report: Report) -> str:
    target = report["target"]["name"]
    return f"PASS: it compiles for {target}, and fits" if report["passed"] else f"FAIL on {target}"


def summary(report: Report) -> list[tuple[str, str]]:
    target, memory, programs = report["target"], report["memory"], report["programs"]
    compiled = sum(not row["error"] for row in programs)
    cost = sum(row["compile_cpu_seconds"] for row in programs)
    peak, capacity = memory["peak_bytes"], memory["capacity_bytes"]
    bound = "" if report["compiles"] else "at least "
    facts = [
        ("Script", report["command"] + (" (shapes only)" if report["shapes_only"] else "")),
        ("Target", f"{target['kind']}, {_count(target['ranks'], 'rank')}"),
        ("Programs", f"{compiled} of {len(programs)} compile, in {cost:.1f} s of CPU time"),
        ("Peak HBM", f"{bound}{size(peak)} of {size(capacity)} a device ({peak / capacity:.0%})"),
        ("Live tensors", f"{size(memory['tensor_peak_bytes'])} at most"),
    ]
    if top := memory["fullest_launch"]:
        scratch = "" if top["scratch_bytes"] is None else f"{size(top['scratch_bytes'])} scratch, "
        parts = f"{size(top['hbm_bytes'])} ({scratch}{size(top['code_bytes'])} code)"
        facts.append(("Fullest launch", f"{parts}, at {top['line']}"))
    if step := report["step_estimate"]:
        which = "The whole run"
        if report["steps"]:
            which = f"Step {step['step']}"
            facts.append(("Steps", f"{report['steps']}, each ended by {report['step_ends_at']}"))
        work = f"{flops(step['flops'])}, {size(step['bytes_moved'])} moved"
        if step["collective_bytes"]:
            work += f", {size(step['collective_bytes'])} from collectives"
        limits = (
            f"compute {seconds(step['compute_seconds'])}, HBM {seconds(step['memory_seconds'])}"
        )
        loops = "; a loop in a program counts once" if step["has_loop"] else ""
        facts += [
            (which, f"{_count(step['launches'], 'launch')}; estimated {work}"),
            ("Roofline bound", f"estimated {seconds(step['roofline_seconds'])} ({limits}){loops}"),
        ]
    if bundle := report.get("bundle"):
        facts.append(("Bundle", f"{_count(bundle['programs'], 'program')} in {bundle['file']}"))
    return facts


def _table(title: str, found: Sequence[Mapping[str, object]], *keys: str) -> Table:
    rows = [tuple(str(row[key]) for key in keys) for row in found]
    return Table(title, tuple(map(str.capitalize, keys)), rows)


def findings(report: Report) -> list[Table]:
    tensors: list[tuple[str, ...]] = [
        (
            size(row["bytes"]),
            "temporary" if row["inside_program"] else str(row["count"]),
            row["type"],
            row["shaped_like"] or "",
            row["line"],
        )
        for row in report["memory"]["largest_tensors"]
    ]
    shapes = [
        {**row, "fills": f"{row['fill']:.0%} of the {row['unit']}"}
        for row in report["wasteful_shapes"]
    ]
    reads = "Host reads, which got placeholders" if report["shapes_only"] else "Host reads"
    return [
        Table(
            "Largest tensors at the fullest launch",
            ("Size", "Count", "Type", "Shaped like", "Made at"),
            tensors,
        ),
        _table("CPU fallbacks", report["fallbacks"], "count", "op", "why", "line"),
        _table(reads, report["host_reads"], "count", "type", "line"),
        _table("Recompiles", report["recompiles"], "step", "why", "line"),
        _table("Shapes that waste tiles", shapes, "shape", "fills", "op", "line"),
    ]


def programs(report: Report) -> Table:
    def row_of(row: Report) -> tuple[str, ...]:
        costs = ["does not compile", "", "", ""]
        if not row["error"]:
            costs = [size(row["scratch_bytes"]), flops(row["flops"]), size(row["bytes_moved"])]
            costs.append(seconds(row["roofline_seconds"]))
        return *map(str, (row["number"], row["ops"], row["launches"])), *costs, row["line"]

    header = ("Program", "Ops", "Launches", "Scratch", "Work", "Moved", "Roofline", "Cut at")
    return Table("Programs, with estimates", header, [row_of(row) for row in report["programs"]])


def _aligned(rows: list[tuple[str, ...]], indent: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def for_terminal(report: Report) -> str:
    lines = ["", *_aligned(list(summary(report)), "")]
    for table in findings(report) if report["programs"] else ():
        lines += ["", table.title + (":" if table.rows else ": none")]
        if table.rows:
            lines += _aligned([table.header, *table.rows[:_MOST_ROWS]], "  ")
        if len(table.rows) > _MOST_ROWS:
            lines.append(f"  and {len(table.rows) - _MOST_ROWS} more")
    lines += ["", *report["notes"], DISCLAIMER, "", headline(report)]
    lines += [f"  {problem}" for problem in report["problems"]]
    # A name could hold a terminal's control codes.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
