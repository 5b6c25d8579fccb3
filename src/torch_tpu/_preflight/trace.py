"""What passes between the command and the process that runs the script."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from _systole.chips import Slice

from .._settings import Option


@dataclasses.dataclass(frozen=True)
class Job:
    script: str
    arguments: list[str]
    target: Slice
    # Of the target's devices: each rank's id and place, their name, and the HBM bytes of one.
    ranks: list[tuple[int, list[int]]]
    kind: str
    capacity: int
    shapes_only: bool
    steps: int | None
    scratch: Path
    no_compile: bool = False

    @property
    def has_real_values(self) -> bool:
        """Without its peers, a rank's values are no more real than placeholders are."""
        return not self.shapes_only and self.target.chips == 1

    @property
    def trace_file(self) -> Path:
        return self.scratch / "trace"


class Product(NamedTuple):
    """A dot, or a convolution seen as one."""

    is_dot: bool
    rows: int
    depth: int
    columns: int
    flops: float
    # How many products of bfloat16 it takes.
    passes: int


class Work(NamedTuple):
    """Of the products that a program's results need. Those in a function from JAX are left out."""

    flops: float
    # The FLOPs of bfloat16 that take as long.
    as_bf16: float
    calls_jax: bool
    # What its collectives bring to the chip.
    collective_bytes: int


class Call(NamedTuple):
    """An op with certain types and arguments, and the first line that called it so."""

    op: str
    line: str
    in_compiled_graph: bool
    results: list[str]
    text: str
    has_loop: bool
    products: list[Product]


class Arrays(NamedTuple):
    """Arrays of one type that one line made. `bytes` is the size of each."""

    type: str
    line: str
    bytes: int
    number: int


@dataclasses.dataclass
class Program:
    text: str
    options: dict[str, Option]
    calls: list[Call]
    # All that is on the device during its fullest launch.
    arrays: list[Arrays]
    work: Work
    line: str
    why: str
    repeats_earlier: bool


class Launch(NamedTuple):
    program: int
    # Bytes of the arrays on the device that are not its inputs.
    other_bytes: int
    # The most that `memory_allocated()` was since the launch before.
    tensors: int


@dataclasses.dataclass
class Trace:
    programs: dict[int, Program] = dataclasses.field(default_factory=dict)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    compiled_calls: list[Call] = dataclasses.field(default_factory=list)
    # The count of launches at the end of each step, which an optimizer ends, or else a wait.
    step_ends: list[int] = dataclasses.field(default_factory=list)
    has_optimizer: bool = False
    most_tensor_bytes: int = 0
    # The count of launches at each of the host's reads.
    reads_at: list[int] = dataclasses.field(default_factory=list)
    # Counts by (line, type), and by (line, op, reason).
    reads: dict[tuple[str, str], int] = dataclasses.field(default_factory=dict)
    fallbacks: dict[tuple[str, str, str], int] = dataclasses.field(default_factory=dict)
    # A parameter or buffer of each shape.
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    # Why the script failed, if it did.
    error: str | None = None
    out_of_memory: bool = False
    # Why the device did not open, so that the script never started.
    bad_setting: str | None = None
