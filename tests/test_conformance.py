"""A seeded slice of the conformance cases. `make test-full` runs them all."""

import pytest
import torch

from tests.conformance.case import some
from tests.conformance.cases import all_cases
from tests.conformance.known_failures import surprise
from torch_tpu import _C

CASES_PER_SUITE = {"forward": 120, "gradient": 40, "tpu": 6}
EVERY_CASE = all_cases()
SLICE = [
    case
    for suite in dict.fromkeys(case.suite for case in EVERY_CASE)
    for _, case in some([c for c in EVERY_CASE if c.suite == suite], CASES_PER_SUITE.get(suite, 12))
]


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c.id, marks=pytest.mark.libtpu if c.suite == "tpu" else ()) for c in SLICE],
)
def test_case(case, fallback_allowed):
    assert surprise(case.run()) is None


def test_every_lowering_is_registered():
    removed = ["this torch has no aten::cholesky"] if torch.__version__ >= "2.14" else []
    assert _C.registration_problems() == removed
