"""The report's JSON. Users store and parse it, so any change but a new key needs a new version."""

from typing import NotRequired, TypedDict

VERSION = 1


class Point(TypedDict):
    """The memory in use during one launch."""

    launch: int
    step: int
    program: int
    hbm_bytes: int
    tensor_bytes: int
    code_bytes: int


class FullestLaunch(Point):
    line: str
    scratch_bytes: int | None


class TensorRow(TypedDict):
    type: str
    count: int
    bytes: int
    shaped_like: str | None
    line: str
    inside_program: bool


class Memory(TypedDict):
    capacity_bytes: int
    tensor_peak_bytes: int
    peak_bytes: int
    fullest_launch: FullestLaunch | None
    largest_tensors: list[TensorRow]
    timeline: list[Point]


class Culprit(TypedDict):
    op: str
    line: str


class _Costs(TypedDict, total=False):
    argument_bytes: int
    result_bytes: int
    scratch_bytes: int
    code_bytes: int
    flops: float
    bytes_moved: float
    collective_bytes: int
    compute_seconds: float
    memory_seconds: float
    roofline_seconds: float
    has_loop: bool


class ProgramRow(_Costs):
    """It has the costs if it compiled, and else an error with the two keys after that."""

    number: int
    line: str
    ops: int
    launches: int
    compile_cpu_seconds: float
    error: str | None
    too_large: NotRequired[bool]
    culprit: NotRequired[Culprit | None]


class StepEstimate(TypedDict):
    flops: float
    bytes_moved: float
    collective_bytes: int
    compute_seconds: float
    memory_seconds: float
    roofline_seconds: float
    step: int | None
    launches: int
    has_loop: bool


class Fallback(TypedDict):
    op: str
    count: int
    line: str
    why: str


class HostRead(TypedDict):
    type: str
    count: int
    line: str


class Recompile(TypedDict):
    program: int
    step: int
    line: str
    why: str


class WastefulShape(TypedDict):
    shape: str
    unit: str
    fill: float
    op: str
    line: str


class SliceRow(TypedDict):
    name: str
    kind: str
    ranks: int


class BundleRow(TypedDict):
    file: str
    programs: int


class Report(TypedDict):
    version: int
    command: str
    target: SliceRow
    shapes_only: bool
    passed: bool
    compiles: bool
    fits: bool
    problems: list[str]
    notes: list[str]
    steps: int
    step_ends_at: str
    memory: Memory
    step_estimate: StepEstimate | None
    programs: list[ProgramRow]
    fallbacks: list[Fallback]
    host_reads: list[HostRead]
    recompiles: list[Recompile]
    wasteful_shapes: list[WastefulShape]
    bundle: NotRequired[BundleRow]
