"""The conformance harness notices each kind of fault."""

import json

import pytest
import torch
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from tests.conformance import expected, operators, report, tolerances
from tests.conformance.case import Case, outcome_of
from tests.conformance.compare import misses_of
from tests.conformance.outcomes import read_run, resumable_outcomes, writing_run
from torch_tpu import _settings

BUILD = {"digest": "a", "commit": "c", "torch": "2", "platform": "cpu", "libtpu": False, "cases": 2}


@pytest.fixture
def tables(monkeypatch):
    """By table, the later columns of the rows that every case has."""
    rows = {}
    monkeypatch.setattr(expected, "_rows", lambda name, _case: rows.get(name, []))
    return rows


def outcome_for(on_device, on_cpu=lambda x: x):
    """Of an op whose three samples are vectors of 1, 2 and 3 ones."""
    op = OpInfo(
        "made_up",
        op=lambda x: (on_device if x.is_tpu else on_cpu)(x),
        dtypes=floating_types(),
        sample_inputs_func=lambda *_, **__: [SampleInput(torch.ones(n)) for n in (1, 2, 3)],
    )
    case = Case(
        "forward", op.name, torch.float32, lambda f: operators.forward(op, torch.float32, f)
    )
    return json.loads(json.dumps(case.run()))


def test_a_known_failure_hides_nothing_worse(tables):
    tables[expected.FAILURES] = [["off by 10 in 2", "a reason"]]
    slightly = outcome_for(lambda x: x + (1e-4 if len(x) == 1 else 0))
    assert slightly["status"] == "failed" and expected.surprise(slightly) is None
    assert "sample 2" in expected.surprise(outcome_for(lambda x: x + [1e-4, 0, 1][len(x) - 1]))
    assert "in 6" in expected.surprise(outcome_for(lambda x: x + 1e-4))
    assert "off by inf" in expected.surprise(outcome_for(lambda x: x * torch.nan))
    assert "IndexError" in expected.surprise(outcome_for(lambda x: x[7]))
    assert "passes now" in expected.surprise(outcome_for(lambda x: x))


def test_a_known_exception_has_a_type_and_a_text(tables):
    outcome = outcome_for(lambda x: x[7])
    assert len(outcome["misses"]) == 3
    for size, known in [
        ("IndexError: index 7", True),
        ("IndexError: 8", False),
        ("KeyError:", False),
    ]:
        tables[expected.FAILURES] = [[size, "a reason"]]
        assert (expected.surprise(outcome) is None) == known


def test_a_fallback_has_to_be_listed_and_to_happen(tables, fallback_allowed):
    def eigenvalue(x):
        return torch.linalg.eig(x[None, :1])[0]

    outcome = outcome_for(eigenvalue, eigenvalue)
    assert "aten::linalg_eig ran on the CPU" in expected.surprise(outcome)
    tables[expected.FALLBACKS] = [["aten::linalg_eig"]]
    assert expected.surprise(outcome) is None
    assert "is native" in expected.surprise(outcome_for(lambda x: x))


def test_an_empty_case_has_to_be_listed(tables):
    outcome = outcome_for(lambda x: x, lambda x: x[7])
    assert "checks nothing" in expected.surprise(outcome)
    tables[expected.EMPTY] = [["a reason"]]
    assert expected.surprise(outcome) is None
    assert "has samples now" in expected.surprise(outcome_for(lambda x: x))


def test_each_result_is_compared_whatever_its_dtype():
    large = torch.tensor([2**60])
    misses = misses_of((torch.ones(1), large + 1, 0.5), (torch.zeros(1).half(), large, 0.25))
    assert [miss["text"][:8] for miss in misses] == [f"result {n}" for n in (0, 0, 1, 2)]


@pytest.mark.parametrize(
    ("name", "dtype", "declared"),
    [
        ("atanh", torch.float32, (0, 0)),
        ("nn.functional.cross_entropy", torch.float32, (0, 0)),
        ("atanh", torch.bfloat16, (0, 1e-2)),
    ],
)
def test_other_devices_and_tests_widen_no_tolerance(name, dtype, declared):
    (op,) = (op for op in op_db if op.full_name == name)
    assert tolerances.declared(op, tolerances.VALUES, dtype) == declared


def test_float32_forward_cases_have_users_options():
    seen, outside = [], dict(_settings.current().xla_options)
    outcome_for(lambda x: (seen.append(dict(_settings.current().xla_options)), x)[1])
    assert seen == [_settings.current().lowered_for.options] * 3
    assert _settings.current().xla_options == outside


def test_a_run_resumes_only_on_its_own_build(tmp_path):
    path, outcome = tmp_path / "run", outcome_of("forward/add/float32", "native")
    with writing_run(path, BUILD, [outcome]):
        pass
    path.write_text(path.read_text() + '{"id": "interrupted')
    assert resumable_outcomes(path, BUILD) == {outcome["id"]: outcome}
    with pytest.raises(SystemExit, match="another build"):
        resumable_outcomes(path, BUILD | {"digest": "b"})
    with writing_run(path, BUILD, []):
        assert read_run(path) == (BUILD, {})


def test_the_report_needs_a_whole_run_and_says_what_it_left_out(tmp_path, capsys):
    with writing_run(tmp_path / "run", BUILD, [outcome_of("bounded/add/float32", "native")]) as add:
        with pytest.raises(SystemExit, match="1 of 2 cases"):
            report.main([tmp_path / "run"])
        add(outcome_of("tpu/add/float32", "native"))
    report.main([tmp_path / "run"])
    page = " ".join(capsys.readouterr().out.split())
    assert "| bounded | 1 | 1 | 0 | 0 |" in page and "nothing was compiled for a TPU" in page
