"""Programs name the op and the user's line behind each instruction, for XLA's profiles."""

import re
import sys

import pytest
import torch

from tests.support import dumped_programs


def locations(texts):
    """The op, file and line of each instruction that has them, by the instruction's kind."""
    found = {}
    for text in texts:
        pattern = r'^(#op\d+) = loc\("([^"]*)"\("([^"]*)":(\d+):0\)\)$'
        aliases = {a: (op, file, int(n)) for a, op, file, n in re.findall(pattern, text, re.M)}
        for kind, alias in re.findall(r'"stablehlo\.(\w+)".* loc\((#op\d+)\)$', text, re.M):
            found.setdefault(kind, set()).add(aliases.get(alias))
    return found


def next_line():
    return sys._getframe(1).f_lineno + 1


@pytest.mark.parametrize("eager_mode", ["fused", "strict", "debug"])
def test_each_instruction_has_its_op_and_line(eager_mode):
    x = torch.ones(3, 17, 19).to("tpu")
    with torch.tpu.set_eager_mode(eager_mode), dumped_programs(located=True) as texts:
        first = next_line()
        y = x.sin()
        y = y.flip(1)
        y.cpu()
    found = locations(texts)
    assert found["sine"] == {("aten::sin", "test_locations.py", first)}
    assert found["reverse"] == {("aten::flip", "test_locations.py", first + 1)}


def test_the_lines_outlast_new_sizes_and_padding():
    def step(length):
        x = torch.ones(7, length).to("tpu")
        for _ in range(12):
            x = x.cos().neg()
        return x.tanh().sum(1).cpu()

    step(21)
    with dumped_programs(located=True) as texts:
        [step(length) for length in (22, 23, 24, 25)]
    assert "padded to these bounds" in torch.tpu.explain()
    line = step.__code__.co_firstlineno + 4
    assert locations(texts)["tanh"] == {("aten::tanh", "test_locations.py", line)}


def test_a_compiled_graph_has_the_lines_that_it_was_traced_from():
    def function(x):
        y = x.sin()
        return y.flip(0)

    with dumped_programs(located=True) as texts:
        torch.compile(function)(torch.ones(5, 31).to("tpu")).cpu()
    found, first = locations(texts), function.__code__.co_firstlineno
    assert found["sine"] == {("aten::sin", "test_locations.py", first + 1)}
    assert found["reverse"] == {("aten::flip", "test_locations.py", first + 2)}


@pytest.mark.parametrize(
    ("size", "file", "spelled"),
    [
        (1, '/home/someone/a"b\\c.py', r"a\22b\5Cc.py"),
        (2, "\n}é.py", r"\0A}\C3\A9.py"),
        (3, "\udcff.py", "?.py"),
    ],
)
def test_a_files_name_stays_text_and_loses_its_folders(size, file, spelled):
    x = torch.zeros(size, 13, 29).to("tpu")
    with dumped_programs(located=True) as texts:
        assert eval(compile("x.cos().cpu()", file, "eval"), {"x": x}).eq(1).all()
    assert locations(texts)["cosine"] == {("aten::cos", spelled, 1)}


def test_xla_gets_the_names_and_the_disk_cache_ignores_them(python, tmp_path):
    script = "import torch\n{}torch.ones(9).to('tpu').sin().cpu()\nprint(torch.tpu.metrics())"
    variables = {
        "TORCH_TPU_CACHE_DIR": str(tmp_path / "cache"),
        "TORCH_TPU_COMPILER_OPTIONS": f"xla_dump_to={tmp_path / 'xla'}",
    }
    assert "'compiles': 1," in python(script.format(""), **variables)
    (optimized,) = (tmp_path / "xla").glob("*after_optimizations.txt")
    assert 'op_name="aten::sin"' in optimized.read_text() and "<string>" in optimized.read_text()
    assert "'compiles': 0," in python(script.format("\n\n"), **variables)
