"""The report in words and tables, and its form on a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .report import Report, size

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


def was_compiled(report: Report) -> bool:
    return report["compiles"] is not None


def disclaimer(report: Report) -> str:
    if was_compiled(report):
        return "libtpu compiled the programs, and no TPU ran them. Times and costs are estimates."
    return "No TPU ran the programs. Work and times count only matrix products and convolutions."


def headline(report: Report) -> str:
    target = report["target"]["name"]
    if not was_compiled(report):
        if report["passed"]:
            return f"PASS, with nothing compiled: its arrays alone fit on {target}"
        return f"FAIL on {target}, with nothing compiled"
    return f"PASS: it compiles for {target}, and fits" if report["passed"] else f"FAIL on {target}"


def _compiles(report: Report) -> str:
    rows = report["programs"]
    if not was_compiled(report):
        return f"{len(rows)} recorded, and none compiled"
    compiled = sum(not row["error"] for row in rows)
    cost = sum(row["compile_cpu_seconds"] for row in rows)
    return f"{compiled} of {len(rows)} compile, in {cost:.1f} s of CPU time"


def _fullest_launch(top: Report) -> str:
    if top["code_bytes"] is None:
        parts = "arrays padded to tiles; no scratch or code"
    else:
        scratch = "" if top["scratch_bytes"] is None else f"{size(top['scratch_bytes'])} scratch, "
        parts = f"{scratch}{size(top['code_bytes'])} code"
    return f"{size(top['hbm_bytes'])} ({parts}), at {top['line']}"


def _step(report: Report) -> list[tuple[str, str]]:
    step, facts, which = report["step_estimate"], [], "The whole run"
    if report["steps"]:
        which = f"Step {step['step']}"
        facts.append(("Steps", f"{report['steps']}, each ended by {report['step_ends_at']}"))
    if was_compiled(report):
        work = f"estimated {flops(step['flops'])}, {size(step['bytes_moved'])} moved"
        compute, traffic = seconds(step["compute_seconds"]), seconds(step["memory_seconds"])
        name = "Roofline bound"
        bound = f"estimated {seconds(step['roofline_seconds'])} (compute {compute}, HBM {traffic})"
    else:
        work = f"{flops(step['product_flops'])} in products"
        name = "Lower bound"
        bound = f"{seconds(step['product_seconds'])} for those products at the published peak"
        if step["calls_jax"]:
            bound += "; functions from JAX, such as flash attention, are not counted"
    if step["collective_bytes"]:
        work += f", {size(step['collective_bytes'])} from collectives"
        # A report from 0.1.0 lacks it.
        if (beside := step.get("collective_bytes_with_products")) is not None:
            share = math.floor(100 * beside / step["collective_bytes"])
            work += f" ({share}% in programs with products)"
    if step["has_loop"]:
        bound += "; a loop in a program counts once"
    return [*facts, (which, f"{_count(step['launches'], 'launch')}; {work}"), (name, bound)]


def summary(report: Report) -> list[tuple[str, str]]:
    target, memory = report["target"], report["memory"]
    peak, capacity = memory["peak_bytes"], memory["capacity_bytes"]
    used = ("" if report["compiles"] else "at least ") + size(peak)
    whole = ("" if was_compiled(report) else "the published ") + size(capacity)
    facts = [
        ("Script", report["command"] + (" (shapes only)" if report["shapes_only"] else "")),
        ("Target", f"{target['kind']}, {_count(target['ranks'], 'rank')}"),
        ("Programs", _compiles(report)),
        ("Peak HBM", f"{used} of {whole} a device ({peak / capacity:.0%})"),
        ("Live tensors", f"{size(memory['tensor_peak_bytes'])} at most"),
    ]
    if top := memory["fullest_launch"]:
        facts.append(("Fullest launch", _fullest_launch(top)))
    if report["step_estimate"]:
        facts += _step(report)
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
    def costs_of(row: Report) -> list[str]:
        if not was_compiled(report):
            return [flops(row["product_flops"]), seconds(row["product_seconds"])]
        if row["error"]:
            return ["does not compile", "", "", ""]
        costs = [size(row["scratch_bytes"]), flops(row["flops"]), size(row["bytes_moved"])]
        return [*costs, seconds(row["roofline_seconds"])]

    rows = [
        (*(str(row[key]) for key in ("number", "ops", "launches")), *costs_of(row), row["line"])
        for row in report["programs"]
    ]
    title, costs = "Programs, with estimates", ["Scratch", "Work", "Moved", "Roofline"]
    if not was_compiled(report):
        title, costs = "Programs, not compiled", ["Products", "Lower bound"]
    return Table(title, ("Program", "Ops", "Launches", *costs, "Cut at"), rows)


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
    lines += ["", *report["notes"], disclaimer(report), "", headline(report)]
    lines += [f"  {problem}" for problem in report["problems"]]
    # A name could hold a terminal's control codes.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
