"""The report of a compile, from a made-up trace and analysis, so that it needs no libtpu."""

import json
from pathlib import Path

from _systole.chips import Slice
from tests.preflight.support import read_page
from torch_tpu._preflight import page, report, wording
from torch_tpu._preflight.compiling import Outcome
from torch_tpu._preflight.targets import Analysis
from torch_tpu._preflight.trace import Arrays, Call, Job, Launch, Program, Trace, Work

# What the report.py of release 0.1.0 makes of the trace and outcomes below.
RELEASED = json.loads(Path(__file__).with_name("released_reports.json").read_text())


def reports():
    """Of a job that passes, one that needs too much scratch, and one that libtpu refuses."""
    job = Job(
        "train.py",
        [],
        Slice.named("v5e-1"),
        [(0, [0, 0, 0])],
        "TPU v5 lite",
        1 << 20,
        False,
        None,
        Path(),
    )
    call = Call("aten::neg", "train.py:2", False, ["f32[9, 9]"], "", False, [])
    arrays = [Arrays("f32[9, 9]", "train.py:1", 324, 3)]
    program = Program(
        "", {}, [call], arrays, Work(0, 0, False, 0), "train.py:3", "the first of its kind", False
    )
    trace = Trace({1: program}, [Launch(1, 324, 972)])
    outcomes = [
        Outcome(Analysis(8192, 8192, 0, scratch, 100, 81.0, 648.0, b""), 2.0)
        for scratch in (1000, 1 << 20)
    ]
    outcomes.append(Outcome(error="no such op", culprit=call))
    return [report.make(job, trace, {1: outcome}) for outcome in outcomes]


def with_keys_of(old, new):
    if isinstance(old, dict):
        return {key: with_keys_of(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [with_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_a_report_of_a_compile_has_only_gained_keys():
    assert with_keys_of(RELEASED, reports()) == RELEASED


def test_a_released_report_reads_like_a_new_one():
    for old, new in zip(RELEASED, reports(), strict=True):
        assert wording.for_terminal(old) == wording.for_terminal(new)
        assert page.render(old) == page.render(new)
        assert "libtpu compiled the programs" in read_page(page.render(new))[1]
