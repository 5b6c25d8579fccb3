"""What surrounds a compile, with a stand-in for libtpu's compiler, whose figures are made up."""

import os

import pytest

from tests.preflight.support import dumps_in, keys_in, line_of, script
from torch_tpu._preflight import compiling, targets

pytestmark = pytest.mark.slow

SOURCE = """
    import torch
    x = torch.ones(5).to("tpu").sin()
    x.cpu()
    y = x.cos() + 1
    y.cpu()
"""


@pytest.fixture
def compiled(in_process, monkeypatch, tmp_path):
    def run(on_cosine):
        class Topology:
            def analyse(self, text, options, serialize):
                if "stablehlo.cosine" in text:
                    on_cosine()
                sizes = dict.fromkeys(("arguments", "outputs", "aliased", "scratch", "code"), 512)
                return sizes | {"costs": {"flops": 5}, "executable": text.encode() * serialize}

        # The workers are forks, so they inherit these.
        monkeypatch.setattr(targets, "topology", lambda _: Topology())
        monkeypatch.setattr(compiling, "_describe", describe)
        arguments = "--json", "--bundle", "bundle", script(tmp_path, SOURCE)
        variables = {"TPU_LIBRARY_PATH": __file__, "TORCH_TPU_DUMP_DIR": "dumps"}
        return in_process("--shapes-only", *arguments, cwd=tmp_path, **variables)

    return run


def describe(target):
    return *targets.as_published(target)[:2], 1 << 30


def refuse():
    raise RuntimeError("no cosine")


def test_a_job_that_compiles_gets_its_figures_and_a_bundle(compiled, tmp_path):
    done = compiled(lambda: None)
    report = done.report
    assert done.status == 0 and report["compiles"] and report["fits"] and not report["no_compile"]
    assert report["memory"]["capacity_bytes"] == 1 << 30
    assert report["memory"]["fullest_launch"]["code_bytes"] == 2 * 512
    assert report["step_estimate"]["flops"] == 2 * 5 and report["bundle"]["programs"] == 2
    keys, texts = keys_in(tmp_path / "bundle"), dumps_in(tmp_path / "dumps").values()
    assert [sum(text.encode() in key for key in keys) for text in texts] == [1, 1]


@pytest.mark.parametrize(
    "fault, message", [(refuse, "no cosine"), (lambda: os._exit(1), "libtpu crashed")]
)
def test_the_op_at_fault_is_named(compiled, tmp_path, fault, message):
    done = compiled(fault)
    assert done.status == 1 and done.report["compiles"] is False
    (problem,) = done.report["problems"]
    assert problem.startswith(f"aten::cos at {line_of(tmp_path / 'train.py', 'y =')}")
    assert message in problem and not (tmp_path / "bundle").exists()
