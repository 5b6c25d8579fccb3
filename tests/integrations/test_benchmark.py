"""The benchmark's plumbing. No test here depends on how long anything takes."""

import json
import shutil

import pytest
import torch

from benchmarks import publish, report
from benchmarks.__main__ import main, selected
from benchmarks.parts import checked_error
from tests.support import PROJECT


@pytest.fixture
def page(tmp_path):
    return shutil.copy(PROJECT / "docs/performance.md", tmp_path / "performance.md")


def section(page, part):
    return page.read_text().split(f"<!-- {part} -->")[1].split("<!-- end -->")[0]


def test_a_row_is_measured_saved_and_published(tmp_path, page):
    results, others = tmp_path / "results.json", section(page, "jobs")
    with pytest.raises(SystemExit):
        main(["ops:add/256*", "--rounds", "1", "--output", str(results)])
    run = report.read(results)
    row = run["parts"]["ops"]["add/256x256"]
    assert row["speed"] == pytest.approx(row["cpu_ms"] / row["tpu_ms"])
    assert (row["error"], row["fallbacks"]) == (0, {})

    row["fallbacks"] = {"aten::add": 3}
    run["parts"]["ops"]["sort/1000000"] = {"failed": "exit status 1: a | b"}
    for _ in range(2):
        assert publish.publish([json.loads(json.dumps(run))], page) == ["ops"]
    text = section(page, "ops")
    assert text.count(f"| Speed over the tuned CPU, mean | {row['speed']:.2f} |") == 1
    assert "(on the CPU: 3 of `aten::add`)" in text and "| CPU fallbacks | 3 |\n" in text
    assert r"Failed: exit status 1: a \| b" in text and "| Rows that failed | 1 |" in text
    assert section(page, "jobs") == others
    verdicts = report.target_table(report.figures_of("ops", run["parts"]["ops"]))
    assert "| CPU fallbacks | 3 | at most 0, MISSED |" in verdicts


def test_the_page_has_a_place_for_every_part(page):
    assert all(f"<!-- {part} -->\n" in page.read_text() for part in report.PARTS)


def test_rows_are_chosen_by_name_and_pattern():
    chosen = selected(["first_step:gpt2,ls*", "tiny_ops", "first_step:gpt2"], quick=False)
    assert chosen == {"first_step": ["gpt2", "lstm"], "tiny_ops": []}
    for part, rows in selected([], quick=True).items():
        assert rows and set(rows) <= set(report.PARTS[part].rows)
    with pytest.raises(ValueError, match="first_step has no row 'brt'; it has bert"):
        selected(["first_step:brt"], quick=False)


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, torch.nan], [[1.0, 2.0]]])
def test_wrong_results_get_no_figure(wrong):
    with pytest.raises(ValueError, match="wrong results"):
        checked_error([torch.tensor(wrong)], [torch.tensor([1.0, 2.0])], 1e-3)


def test_results_of_another_version_are_refused(tmp_path):
    (path := tmp_path / "results.json").write_text('{"version": 0}')
    with pytest.raises(ValueError, match="run `make bench` again"):
        report.read(path)
