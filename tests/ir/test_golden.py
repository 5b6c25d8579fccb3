"""Programs have the text that is in golden/. After an intended change, run `make golden`.

NAME.mlir holds for both targets. Where they differ, there are NAME.cpu.mlir and NAME.tpu.mlir.
"""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import alone
from tests.distributed.test_for_tpus import compile_as_one_rank
from tests.for_tpu import lowering_for_tpu
from tests.ir.programs import PROGRAMS
from tests.support import dumped_programs, moved

GOLDEN = Path(__file__).with_name("golden")


def text_of(function, *inputs):
    inputs = moved(inputs, "tpu")
    with dumped_programs() as texts:
        function(*inputs).cpu()
    return "\n".join(texts)


def texts_for(target):
    with lowering_for_tpu(dynamic_shapes=True) if target == "tpu" else contextlib.nullcontext():
        return {name: text_of(*program) for name, program in PROGRAMS.items()}


def all_reduce():
    dist.all_reduce(x := torch.ones(8).to("tpu"))
    x.cpu()


@pytest.fixture(scope="module")
def lowered(request):
    """Each file's text, from new processes: what ran earlier decides which numbers are inputs."""
    cpu, tpu = alone(texts_for, "cpu"), alone(texts_for, "tpu")
    # On the CPU plugin a collective goes through Gloo, and is no program.
    files = {
        "all_reduce.tpu.mlir": "\n".join(alone(compile_as_one_rank, "v6e-4", all_reduce, False))
    }
    for name in PROGRAMS:
        if cpu[name] == tpu[name]:
            files[f"{name}.mlir"] = cpu[name]
        else:
            files |= {f"{name}.cpu.mlir": cpu[name], f"{name}.tpu.mlir": tpu[name]}
    if request.config.getoption("--update-golden"):
        for path in GOLDEN.iterdir():
            path.unlink()
        for name, text in files.items():
            (GOLDEN / name).write_text(text)
    return files


def test_the_targets_differ_in_the_same_programs(lowered):
    assert set(lowered) == {path.name for path in GOLDEN.iterdir()}


def test_each_program_has_its_golden_text(lowered):
    for name, text in lowered.items():
        assert "func.func" in text, name
        assert text == (GOLDEN / name).read_text(), name
