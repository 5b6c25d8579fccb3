"""Judges outcomes by three tables: the known failures, the fallbacks and the empty cases."""

import dataclasses
import functools
import math
import re
from pathlib import Path

from tests.environment import HAS_LIBTPU, IS_SIMULATED

FAILURES, FALLBACKS, EMPTY = "known_failures.txt", "known_fallbacks.txt", "known_empty.txt"


@functools.cache
def _table(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    rows = [line.split(" | ") for line in lines if line and not line.startswith("#")]
    return [([column.split(",") for column in row[:3]], row[3:]) for row in rows]


def _rows(name, case_id):
    """The later columns of each row whose suites, names and dtypes include the case's."""
    parts = case_id.split("/")
    return [
        rest
        for columns, rest in _table(name)
        if all(column == ["*"] or p in column for p, column in zip(parts, columns, strict=True))
    ]


@dataclasses.dataclass(frozen=True)
class KnownFailure:
    size: str
    reason: str

    def covers(self, miss, outcome):
        bound = re.fullmatch(r"off by (\S+)(?: in (\d+))?", self.size)
        if bound:
            error, elements = float(bound[1]), float(bound[2] or math.inf)
            return "error" in miss and miss["error"] <= error and _elements(outcome) <= elements
        kind, _, text = self.size.partition(":")
        return miss.get("exception") == kind and text.strip() in miss["text"]

    @property
    def may_pass(self):
        """Rounding depends on the processor, and an absent libtpu refuses nothing."""
        needs_libtpu = self.size.startswith("RefusedByLibtpu")
        return self.reason.startswith("Rounding") or (needs_libtpu and not HAS_LIBTPU)


def _elements(outcome):
    return sum(miss.get("elements", 0) for miss in outcome["misses"])


def known_failures(case_id):
    return [KnownFailure(*row) for row in _rows(FAILURES, case_id)]


def reason_for(outcome):
    """Why a case fails, or None if the table does not account for all of it."""
    if _unknown_misses(outcome):
        return None
    rows = known_failures(outcome["id"])
    return next(row.reason for row in rows if row.covers(outcome["misses"][0], outcome))


def _unknown_misses(outcome):
    rows = known_failures(outcome["id"]) if outcome["status"] != "crashed" else []
    return [m for m in outcome["misses"] if not any(row.covers(m, outcome) for row in rows)]


def _known_fallbacks(case_id):
    rows = _rows(FALLBACKS, case_id)
    if IS_SIMULATED:
        rows = rows + _rows(FALLBACKS, f"simulated:{case_id}")
    return {op for (ops,) in rows for op in ops.split(",")}


def _size_of(miss, outcome):
    if "error" not in miss:
        return f"{miss['exception']}: {miss['text'][:200]}"
    worst = max(other.get("error", 0) for other in outcome["misses"])
    return f"off by {worst:g} in {_elements(outcome)}"


def surprise(outcome):
    """What is wrong with an outcome, given the tables; None if nothing is."""
    case_id, status, problems = outcome["id"], outcome["status"], []
    if misses := _unknown_misses(outcome):
        worst = max(misses, key=lambda miss: miss.get("error", math.inf))
        more = f" (and {len(misses) - 1} more)" if len(misses) > 1 else ""
        text = f": {worst['text']}" if "error" in worst else ""
        problems.append(f"{_size_of(worst, outcome)}{text} [{worst['where']}]{more}")
    if (status == "empty") != bool(_rows(EMPTY, case_id)):
        listed = f"it has samples now: take it out of {EMPTY}"
        problems.append(
            f"it checks nothing, and is not in {EMPTY}" if status == "empty" else listed
        )
    known, seen = _known_fallbacks(case_id), set(outcome["fallbacks"])
    if seen - known:
        problems.append(f"{', '.join(sorted(seen - known))} ran on the CPU: not in {FALLBACKS}")
    if status in ("native", "fallback"):
        if known - seen:
            problems.append(
                f"{', '.join(sorted(known - seen))} is native: take it out of {FALLBACKS}"
            )
        if not all(row.may_pass for row in known_failures(case_id)):
            problems.append(f"it passes now: take it out of {FAILURES}")
    return "; ".join(problems) or None


def missing_rows(outcome):
    """Yields each table that lacks a row for the outcome, and that row with what was measured."""
    case = outcome["id"].replace("/", " | ")
    for size in dict.fromkeys(_size_of(miss, outcome) for miss in _unknown_misses(outcome)):
        yield FAILURES, f"{case} | {size} | REASON"
    if unknown := set(outcome["fallbacks"]) - _known_fallbacks(outcome["id"]):
        yield FALLBACKS, f"{case} | {','.join(sorted(unknown))}"
    if outcome["status"] == "empty" and not _rows(EMPTY, outcome["id"]):
        yield EMPTY, f"{case} | REASON"
