"""Reads the table of known failures."""

import functools
from pathlib import Path


@functools.cache
def _rows():
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    rows = [line.split(maxsplit=3) for line in lines if line and not line.startswith("#")]
    return [([column.split(",") for column in row[:3]], row[3]) for row in rows]


def reason_for(case_id):
    for columns, reason in _rows():
        pairs = zip(case_id.split("/"), columns, strict=True)
        if all(part in column or column == ["*"] for part, column in pairs):
            return reason
    return None


def surprise(outcome):
    """What is wrong with an outcome, given the table; None if nothing is."""
    known = reason_for(outcome["id"])
    if outcome["status"] == "crashed" or (outcome["status"] == "failed" and not known):
        return outcome["detail"]
    if known and not known.startswith("Rounding") and outcome["status"] in ("native", "fallback"):
        return "it passes now: take it out of known_failures.txt"
    return None
