"""The end of explain(): what to change, by the time that it has cost the process."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import _C
from ._lines import Line

_MOST_ITEMS = 8
_LEAST_SECONDS = 0.01

# By what keeps changing from one program to the next.
FOR_COMPILES = {
    "shape": "Pad to a few fixed sizes, or drop the last short batch.",
    "argument": "Pass that argument as a tensor, or keep it to a few values.",
    "ops": "Run the same ops in each iteration, or call torch.tpu.synchronize() at its end.",
    "other": "Keep the same tensors alive and the same settings in each iteration.",
}


class Recompiles(NamedTuple):
    line: Line
    programs: int
    seconds: float
    kind: str


class _Item(NamedTuple):
    seconds: float
    cause: str
    remedy: str


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _compiles(totals: dict[str, Any], recompiles: Sequence[Recompiles]) -> Iterator[_Item]:
    for line, programs, seconds, kind in recompiles:
        yield _Item(seconds, f"compiles: {programs} similar programs at {line}", FOR_COMPILES[kind])
    count = totals["compiles"] - sum(each.programs for each in recompiles)
    yield _Item(
        totals["compile_seconds"] - sum(each.seconds for each in recompiles),
        f"compiles: {count} {'other ' * bool(recompiles)}program{'s' * (count != 1)}",
        "A later run loads these from the disk cache. Keep TORCH_TPU_CACHE_DIR on a lasting disk.",
    )


def _waits_and_fallbacks(costs: _C.Costs) -> Iterator[_Item]:
    waits = dict(costs.waits)
    for (line, op), cost in costs.fallbacks.items():
        # A fallback reads its operands.
        wait = waits.pop(line, None)
        yield _Item(
            cost.seconds + (wait.seconds if wait else 0),
            f"fallbacks: {op} ran on the CPU {_times(cost.count)} at {Line(*line)}",
            "Use an op that runs on the device, or call this one outside the loop.",
        )
    for line, cost in waits.items():
        yield _Item(
            cost.seconds,
            f"reads: the host waited for the device {_times(cost.count)} at {Line(*line)}",
            "Keep the value on the device, and read it every few steps or one step late.",
        )


def _padding(costs: _C.Costs, busy_seconds: float) -> _Item:
    share = 1 - costs.exact_bytes / costs.padded_bytes if costs.padded_bytes else 0
    return _Item(
        share * busy_seconds,
        f"padding: {share:.0%} of the bytes computed were padding for sizes that vary",
        "Batch inputs of similar lengths, or pad to a few sizes of your own.",
    )


def _idleness(costs: _C.Costs, busy_seconds: float) -> _Item:
    total = costs.idle_seconds + busy_seconds
    return _Item(
        costs.idle_seconds - sum(cost.seconds for cost in costs.waits.values()),
        f"an idle device: it had work for {busy_seconds / (total or 1):.0%} of the time",
        "Load data in a DataLoader's workers, use larger batches, or use torch.compile.",
    )


def advise(recompiles: Sequence[Recompiles]) -> list[str]:
    totals, costs = _C.metrics(), _C.costs()
    items = [
        *_compiles(totals, recompiles),
        *_waits_and_fallbacks(costs),
        _padding(costs, totals["busy_seconds"]),
        _idleness(costs, totals["busy_seconds"]),
    ]
    worth_naming = sorted((item for item in items if item.seconds >= _LEAST_SECONDS), reverse=True)
    if not worth_naming:
        return ["Nothing to change: no time has been lost that is worth naming."]
    lines = ["What to change, largest cost first:"]
    for seconds, cause, remedy in worth_naming[:_MOST_ITEMS]:
        lines += [f"{seconds:8.2f} s  {cause}", f"{'':12}{remedy}"]
    return lines
