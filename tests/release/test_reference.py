"""The tables of docs/reference.md are those of the code."""

import ast
import re

from _systole import variables
from tests.support import PROJECT
from torch_tpu._patches.table import PATCHES

VARIABLES = [one for one in vars(variables).values() if isinstance(one, variables.Variable)]


def table_under(heading):
    section = (PROJECT / "docs/reference.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def test_the_reference_lists_the_variables():
    declared = [[f"`{one.name}`", one.values, one.default, one.meaning] for one in VARIABLES]
    assert table_under("Environment variables") == declared


def test_only_the_table_reads_our_variables():
    named = {
        file.name
        for file in PROJECT.glob("src/**/*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and re.fullmatch(r"TORCH_TPU_\w+", str(node.value))
    }
    assert named == {"variables.py"}


def test_the_reference_lists_the_patches():
    declared = [[f"`{one.name}`", one.reason, one.when, one.checked_with] for one in PATCHES]
    assert table_under("Patches") == declared
    assert len({one.name for one in PATCHES}) == len(PATCHES)
