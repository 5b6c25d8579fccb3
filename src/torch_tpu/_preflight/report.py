"""Turns a trace, and what libtpu made of its programs if it was asked, into the report's JSON."""

import bisect
import collections
import itertools
import shlex
from fractions import Fraction
from typing import Any

from . import tiles
from .compiling import Outcome
from .trace import Call, Job, Program, Trace

# Users store and parse the report, so any change but a new key needs a new version.
VERSION = 1
Report = dict[str, Any]
# Compiles are expected in two steps: the first makes the optimizer's state, the second uses it.
WARM_UP_STEPS = 2
_MOST_POINTS, _MOST_TENSORS = 1000, 10
# The figures of a program, and of a step, that only a compile gives.
_COMPILED_BYTES = ("argument_bytes", "result_bytes", "scratch_bytes", "code_bytes")
_COMPILED_COSTS = ("flops", "bytes_moved", "compute_seconds", "memory_seconds", "roofline_seconds")
_NOT_COMPILED = (
    "Nothing was compiled for the TPU, so scratch memory and code are not counted. "
    "A job that passes here may still not compile, or not fit."
)


def size(bytes: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if bytes >= 1024**power:
            return f"{bytes / 1024**power:.2f} {unit}"
    return f"{bytes:.0f} B"


def _is_collective(call: Call) -> bool:
    return call.op.startswith("c10d::")


def _own_bytes(number: int, trace: Trace, outcome: Outcome) -> int:
    """A program's arguments, results and scratch memory. A lower bound with no analysis."""
    if outcome.analysis:
        return outcome.analysis.data
    everything = sum(arrays.bytes * arrays.number for arrays in trace.programs[number].arrays)
    others = max(launch.other_bytes for launch in trace.launches if launch.program == number)
    return max(everything - others, outcome.bytes_wanted)


def _padding_factor(program: Program) -> Fraction:
    """How much the tiles add to all the arrays of its fullest launch. Others are taken as alike."""
    plain = sum(arrays.bytes * arrays.number for arrays in program.arrays)
    padded = sum(tiles.padded_bytes_of(arrays.type) * arrays.number for arrays in program.arrays)
    return Fraction(padded, plain) if plain else Fraction(1)


def _timeline(job: Job, trace: Trace, outcomes: dict[int, Outcome]) -> list[Report]:
    own: dict[int, int] = {}
    padding: dict[int, Fraction] = {}
    points: list[Report] = []
    code = 0
    for index, launch in enumerate(trace.launches):
        if (number := launch.program) not in own:
            outcome = outcomes[number]
            own[number] = _own_bytes(number, trace, outcome)
            if job.no_compile:
                padding[number] = _padding_factor(trace.programs[number])
            code += outcome.analysis.code if outcome.analysis else 0
        data = int((launch.other_bytes + own[number]) * padding.get(number, 1))
        points.append(
            {
                "launch": index,
                "step": bisect.bisect_right(trace.step_ends, index) + 1,
                "program": number,
                "hbm_bytes": data + code,
                "tensor_bytes": launch.tensors,
                "code_bytes": None if job.no_compile else code,
            }
        )
    return points


def _largest_tensors(program: Program, names: dict[str, str]) -> list[Report]:
    counts: collections.Counter[tuple[str, str, int]] = collections.Counter()
    for arrays in program.arrays:
        counts[arrays.type, arrays.line, arrays.bytes] += arrays.number
    rows = [(type, line, each, number, False) for (type, line, each), number in counts.items()]
    # Of a line's temporaries, one of each size is listed: the rest are mostly its reshapes.
    seen = {(line, each) for _, line, each in counts}
    for call in program.calls:
        for type in call.results:
            if (key := (call.line, tiles.bytes_of(type))) not in seen:
                seen.add(key)
                rows.append((type, *key, 1, True))
    rows.sort(key=lambda row: (-row[2] * row[3], row[4]))
    return [
        {
            "type": type,
            "count": number,
            "bytes": each * number,
            "shaped_like": names.get(str(tiles.shape_of(type))),
            "line": line,
            "inside_program": inside,
        }
        for type, line, each, number, inside in rows[:_MOST_TENSORS]
    ]


def _fullest(points: list[Report]) -> Report:
    return max(points, key=lambda point: point["hbm_bytes"])


def _memory(job: Job, trace: Trace, outcomes: dict[int, Outcome]) -> Report:
    points = _timeline(job, trace, outcomes)
    tensors = max([trace.most_tensor_bytes, *(launch.tensors for launch in trace.launches)])
    stride = -(-len(points) // _MOST_POINTS) or 1
    memory: Report = {
        "capacity_bytes": job.capacity,
        "tensor_peak_bytes": tensors,
        "peak_bytes": tensors,
        "fullest_launch": None,
        "largest_tensors": [],
        "timeline": [_fullest(points[i : i + stride]) for i in range(0, len(points), stride)],
    }
    if points:
        top = _fullest(points)
        program, analysis = trace.programs[top["program"]], outcomes[top["program"]].analysis
        scratch = analysis.scratch if analysis else None
        memory["fullest_launch"] = {**top, "line": program.line, "scratch_bytes": scratch}
        # The runtime refuses tensors beyond the capacity, even those that XLA would fuse away.
        memory["peak_bytes"] = max(top["hbm_bytes"], tensors)
        memory["largest_tensors"] = _largest_tensors(program, trace.names)
    return memory


def _program(job: Job, number: int, trace: Trace, outcome: Outcome, launches: int) -> Report:
    program, facts = trace.programs[number], job.target.facts
    row: Report = {
        "number": number,
        "line": program.line,
        "ops": len(program.calls),
        "launches": launches,
        "compile_cpu_seconds": None if job.no_compile else outcome.cpu_seconds,
        "error": None,
    }
    if outcome.analysis is None and not job.no_compile:
        culprit = outcome.culprit
        row["error"], row["too_large"] = outcome.error, outcome.too_large
        row["culprit"] = {"op": culprit.op, "line": culprit.line} if culprit else None
        return row
    row |= {
        "collective_bytes": program.work.collective_bytes,
        "product_flops": program.work.flops,
        "product_seconds": program.work.as_bf16 / facts.bf16_flops_per_second,
        "has_loop": any(call.has_loop for call in program.calls),
        "calls_jax": program.work.calls_jax,
    }
    if (analysis := outcome.analysis) is None:
        return row | dict.fromkeys(_COMPILED_BYTES + _COMPILED_COSTS)
    compute = analysis.flops * tiles.mean_passes(program.calls) / facts.bf16_flops_per_second
    traffic = analysis.bytes_accessed / facts.hbm_bytes_per_second
    return row | {
        "argument_bytes": analysis.arguments,
        "result_bytes": analysis.outputs - analysis.aliased,
        "scratch_bytes": analysis.scratch,
        "code_bytes": analysis.code,
        "flops": analysis.flops,
        "bytes_moved": analysis.bytes_accessed,
        "compute_seconds": compute,
        "memory_seconds": traffic,
        "roofline_seconds": max(compute, traffic),
    }


def _step_estimate(job: Job, trace: Trace, programs: dict[int, Report]) -> Report | None:
    """Of the last step of training, the costliest step of another loop, or else the whole run."""
    if not programs or any(row["error"] for row in programs.values()):
        return None
    spans = list(itertools.pairwise([0, *(trace.step_ends or [len(trace.launches)])]))
    steps = [[programs[launch.program] for launch in trace.launches[slice(*at)]] for at in spans]
    time = "product_seconds" if job.no_compile else "roofline_seconds"
    costs = [sum(row[time] for row in rows) for rows in steps]
    index = len(steps) - 1 if trace.has_optimizer else costs.index(max(costs))
    rows = steps[index]
    known = ["collective_bytes", "product_flops", "product_seconds"]
    known += [] if job.no_compile else _COMPILED_COSTS
    totals: Report = {name: sum(row[name] for row in rows) for name in known}
    start, end = spans[index]
    # A read that ends a step is its last act. After an optimizer's step, it begins the next.
    first, last = (start, end - 1) if trace.has_optimizer else (start + (index > 0), end)
    return {
        **dict.fromkeys(_COMPILED_COSTS),
        **totals,
        "step": index + 1 if trace.step_ends else None,
        "launches": len(rows),
        "programs": len({row["number"] for row in rows}),
        "host_reads": sum(first <= at <= last for at in trace.reads_at),
        "launches_with_collectives": sum(row["collective_bytes"] > 0 for row in rows),
        "collective_bytes_with_products": sum(
            row["collective_bytes"] for row in rows if row["product_flops"] or row["calls_jax"]
        ),
        "has_loop": any(row["has_loop"] for row in rows),
        "calls_jax": any(row["calls_jax"] for row in rows),
    }


def _recompiles(trace: Trace) -> list[Report]:
    steps: dict[int, int] = {}
    trained = len(trace.step_ends) if trace.has_optimizer else 0
    for index, launch in enumerate(trace.launches):
        steps.setdefault(launch.program, bisect.bisect_right(trace.step_ends, index) + 1)
    return [
        {"program": number, "step": steps[number], "line": program.line, "why": program.why}
        for number, program in trace.programs.items()
        if program.repeats_earlier or WARM_UP_STEPS < steps[number] <= trained
    ]


def _problems(job: Job, trace: Trace, memory: Report, programs: list[Report]) -> list[str]:
    problems, hbm = [], f"{size(job.capacity)} of HBM"
    if trace.error:
        problems.append(f"The script {trace.error}")
    if trace.out_of_memory and not job.shapes_only:
        problems.append(
            f"Its tensors exceed the device's {hbm}, or this machine's memory. "
            "Pass --shapes-only to learn how much HBM it needs."
        )
    if not programs and not trace.error:
        problems.append("The script ran nothing on the tpu device in its main process.")
    for row in programs:
        if not row["error"]:
            continue
        message = row["error"].partition("\n")[0][:400]
        if row["too_large"]:
            problems.append(f"The program of {row['line']} does not fit in HBM: {message}")
        elif culprit := row["culprit"]:
            problems.append(f"{culprit['op']} at {culprit['line']} does not compile: {message}")
        else:
            problems.append(f"The program of {row['line']} does not compile: {message}")
    if memory["peak_bytes"] > job.capacity:
        needed = "at least " * job.no_compile + size(memory["peak_bytes"])
        problems.append(
            f"The job needs {needed}, and a device has {hbm}. Use smaller "
            "batches, bfloat16 or activation checkpointing, or shard it over more chips."
        )
    return list(dict.fromkeys(problems))


def _fits(job: Job, trace: Trace, memory: Report, outcomes: dict[int, Outcome]) -> bool | None:
    """None if only a compile could tell."""
    if memory["peak_bytes"] > job.capacity:
        return False
    if job.no_compile:
        return None
    return not trace.out_of_memory and not any(each.too_large for each in outcomes.values())


def make(job: Job, trace: Trace, outcomes: dict[int, Outcome]) -> Report:
    counts = collections.Counter(launch.program for launch in trace.launches)
    programs = {n: _program(job, n, trace, outcomes[n], counts[n]) for n in trace.programs}
    memory = _memory(job, trace, outcomes)
    problems = _problems(job, trace, memory, list(programs.values()))
    calls = [call for program in trace.programs.values() for call in program.calls]
    distinct = {id(call): call for call in trace.compiled_calls + calls}.values()
    notes = [_NOT_COMPILED] * job.no_compile + trace.notes
    top = memory["fullest_launch"]
    if top and top["hbm_bytes"] <= job.capacity < memory["peak_bytes"]:
        fitting = "The arrays of each launch fit" if job.no_compile else "Each launch fits"
        notes.append(f"{fitting}, but the runtime refuses live tensors beyond the capacity.")
    if job.target.chips > 1 and calls and not any(map(_is_collective, calls)):
        notes.append("The script ran no collective, so this is what each chip needs by itself.")
    return {
        "version": VERSION,
        "command": shlex.join([job.script, *job.arguments]),
        "target": {"name": str(job.target), "kind": job.kind, "ranks": len(job.ranks)},
        "shapes_only": job.shapes_only,
        "no_compile": job.no_compile,
        "passed": not problems,
        "compiles": None if job.no_compile else not any(row["error"] for row in programs.values()),
        "fits": _fits(job, trace, memory, outcomes),
        "problems": problems,
        "notes": notes,
        "steps": len(trace.step_ends),
        "step_ends_at": "optimizer.step()" if trace.has_optimizer else "a wait for the device",
        "memory": memory,
        "step_estimate": _step_estimate(job, trace, programs),
        "programs": list(programs.values()),
        "fallbacks": [
            {"op": op, "count": count, "line": line, "why": why}
            for (line, op, why), count in collections.Counter(trace.fallbacks).most_common()
        ],
        "host_reads": [
            {"type": type, "count": count, "line": line}
            for (line, type), count in collections.Counter(trace.reads).most_common()
        ],
        "recompiles": _recompiles(trace),
        "wasteful_shapes": tiles.wasteful(distinct, job.target.facts.matrix_unit),
    }
