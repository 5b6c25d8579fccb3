"""Clicks to learn from. A batch is the arguments of `DLRM.loss`: dense features, ids and clicks."""

from __future__ import annotations

import csv
import math
import re
import unicodedata
import zlib
from array import array
from pathlib import Path

import torch
from torch import Tensor

from examples.common.errors import fail
from examples.common.text import open_text

DENSE_FEATURES, CRITEO_TABLES = 13, 26
FIELDS = 1 + DENSE_FEATURES + CRITEO_TABLES
# pandas writes 7 as 7.0 in a column with gaps, and a spreadsheet as 7,00 or 7E+00. With three
# digits after its mark, 7.000 could be seven thousand.
NUMBER = re.compile(r"[-+]?\d{1,30}([.,](?!\d{3}$)\d{1,30})?([eE][-+]?\d{1,2})?")
LARGEST_COUNT = 1e30


class Simulated:
    """Users whose odds of a click are a hidden sum over their features and ids."""

    def __init__(self, tables: int, rows: int, bag: int = 2) -> None:
        self.tables, self.rows, self.bag = tables, rows, bag
        hidden = torch.Generator().manual_seed(0)
        self.slopes = torch.randn(DENSE_FEATURES, generator=hidden) / 2
        self.appeal = torch.randn(tables, rows, generator=hidden) * 3 / math.sqrt(tables * bag)

    def batch(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        dense = torch.randn(size, DENSE_FEATURES)
        ids = torch.randint(self.rows, (size, self.tables, self.bag))
        appeal = self.appeal[torch.arange(self.tables)[:, None], ids].sum((1, 2))
        return dense, ids, (dense @ self.slopes + appeal).sigmoid().bernoulli()

    def held_out(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.batch(size)


class Criteo:
    """A log in Criteo's format, whose last tenth is held out. Categories are hashed into rows."""

    def __init__(self, path: Path, rows: int) -> None:
        self.tables = CRITEO_TABLES
        numbers, ids = array("f"), array("i")
        with open_text(path) as file:
            for line_number, line in enumerate(file, 1):
                fields = fields_of(line)
                if not any(fields[FIELDS:]):
                    del fields[FIELDS:]
                # Excel may name its delimiter above the header.
                if not any(fields) or (not numbers and fields[0].lower() in ("label", "sep=")):
                    continue
                try:
                    numbers.extend(click_and_counts(fields))
                except ValueError as error:
                    fail(f"{path}, line {line_number}: {error}.")
                ids.extend(zlib.crc32(name.encode()) % rows for name in fields[-self.tables :])
        count = len(ids) // self.tables
        if count < 2:
            fail(f"{path} {'has one record' if count else 'is empty'}. Give a longer log.")
        self.numbers = torch.frombuffer(numbers, dtype=torch.float32).view(count, -1)
        self.ids = torch.frombuffer(ids, dtype=torch.int32).view(count, -1, 1)
        self.seen = count * 9 // 10

    def batch(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.records(torch.randint(self.seen, (size,)))

    def held_out(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.records(torch.randint(self.seen, len(self.ids), (size,)))

    def records(self, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dense = self.numbers[chosen, 1:].clamp(min=0).log1p()
        return dense, self.ids[chosen].long(), self.numbers[chosen, 0]


def fields_of(line: str) -> list[str]:
    """Accents and spaces get one form, so that a category is the same whatever wrote it."""
    line = unicodedata.normalize("NFC", line).replace("\N{NO-BREAK SPACE}", " ")
    # Commas come last, since they may also be decimal marks.
    delimiter = max("\t;,", key=lambda mark: min(line.count(mark), FIELDS - 1))
    (row,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    return [field.strip() for field in row]


def whole_number(field: str) -> float | None:
    number = float(field.replace(",", ".")) if NUMBER.fullmatch(field) else math.nan
    return number if number.is_integer() and abs(number) <= LARGEST_COUNT else None


def click_and_counts(fields: list[str]) -> list[float]:
    if len(fields) != FIELDS:
        raise ValueError(
            f"found {len(fields)} fields, where a record has a label, {DENSE_FEATURES} counts and "
            f"{CRITEO_TABLES} categories, with tabs, commas or semicolons between them"
        )
    label, *counts = fields[: 1 + DENSE_FEATURES]
    if (click := whole_number(label)) is None or click not in (0, 1):
        raise ValueError(f"the label is {label!r}, and must be 0 or 1")
    numbers = [click]
    for count in counts:
        if (number := whole_number(count or "0")) is None:
            raise ValueError(f"a count is {count!r}, and must be a plain whole number, or empty")
        numbers.append(number)
    return numbers
