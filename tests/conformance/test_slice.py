"""A seeded slice of the conformance cases. `make test-full` runs them all."""

import pytest
import torch

from tests.conformance.case import some
from tests.conformance.cases import all_cases
from tests.conformance.expected import surprise
from torch_tpu import _C

EVERY_CASE = all_cases()
SUITES = dict.fromkeys(case.suite for case in EVERY_CASE)
# Its many loops take 20 seconds to compile with users' options.
SLOW = {"forward/svd/float32"}


def some_of_each(counts):
    return [
        pytest.param(case, id=case.id, marks=pytest.mark.slow if case.id in SLOW else ())
        for suite, count in counts.items()
        for _, case in some([c for c in EVERY_CASE if c.suite == suite], count)
    ]


@pytest.mark.parametrize(
    "case", some_of_each(dict.fromkeys(SUITES, 12) | {"forward": 120, "gradient": 40, "jagged": 4})
)
def test_case(case, fallback_allowed):
    assert surprise(case.run()) is None


@pytest.mark.parametrize(
    "case",
    some_of_each({"forward": 16, "gradient": 6, "bounded": 2, "module": 2, "optimizer": 1}),
)
def test_case_with_users_options(case, fallback_allowed, users_options):
    assert surprise(case.run()) is None


def test_every_lowering_is_registered():
    absent = ["cholesky"] if torch.__version__ >= "2.14" else []
    if torch.__version__ < "2.13":
        absent = ["_upsample_lanczos2d_aa", "_upsample_lanczos2d_aa_backward"]
    assert _C.registration_problems() == [f"this torch has no aten::{op}" for op in absent]
