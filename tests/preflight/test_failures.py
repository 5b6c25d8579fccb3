"""Jobs that must fail, and what a failure must not cost."""

import re

import pytest
import safetensors.torch
import torch

from _systole import cli
from _systole.chips import GENERATIONS, Slice
from tests.preflight.support import line_of, preflight, read_page, script
from torch_tpu import _platform
from torch_tpu._preflight import targets, tiles

HUGE = """
    import copy, ctypes, os, pathlib, shutil, numpy, safetensors.torch, torch
    model = torch.nn.Sequential(*(torch.nn.Linear(32768, 32768, bias=False) for _ in range(8)))
    torch.nn.init.trunc_normal_(model[0].weight)
    average = copy.deepcopy(model).half()
    extra = torch.load("sparse.pt")["weight"] * 2
    assert safetensors.torch.load_file("model.safetensors")["w"].tolist() == [7.0]
    model.to("tpu")
    extra = torch.load("sparse.pt", map_location="tpu")["weight"]
    total = model[0].weight[0].sum()
    assert total.item() == 1 and total.isfinite() and not total.isnan()
    assert torch.tensor(5, device="tpu").item() == 5
    assert len(torch.zeros(8, device="tpu").nonzero()) == 8

    state = model.state_dict()
    torch.save(state, "model.pt")
    assert torch.load("model.pt", "cpu")["0.weight"].shape == (32768, 32768)
    with open("partial", "wb") as file:
        torch.save(state, file)
    os.replace("partial", "latest.pt")
    safetensors.torch.save_file({"w": total[None]}, "model.safetensors")
    assert safetensors.torch.load_file("model.safetensors")["w"].tolist() == [1.0]
    numpy.save("array.npy", total.cpu().detach().numpy())
    with open("log.txt", "a") as log:
        log.write(" and after")
    assert pathlib.Path("log.txt").read_text() == "before and after"
    os.rename("log.txt", "log.old")
    shutil.rmtree("old")
    os.makedirs("new/checkpoint")
    torch.save(total, "new/checkpoint/total.pt")
    os.rename("new", "newer")
    assert os.listdir("newer/checkpoint") == ["total.pt"]
    print("native", ctypes.CDLL(None).creat(b"native", 0o600))
"""


def contents(folder):
    return {
        path: path.is_file() and path.stat().st_size < 2**20 and path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize(
    "flags, verdict",
    [
        (
            ["--no-compile"],
            r", with nothing compiled\n  The job needs at least 36\.\d+ GiB, .* 16\.00",
        ),
        pytest.param([], r"\n  The job needs 36\.\d+ GiB, .* 15\.75", marks=pytest.mark.libtpu),
    ],
    ids=["no-compile", "libtpu"],
)
def test_a_huge_model_takes_no_memory_changes_no_file_and_fails_for_hbm(tmp_path, flags, verdict):
    path = script(tmp_path, HUGE)
    with torch.serialization.skip_data():
        torch.save({"weight": torch.empty(2**30)}, tmp_path / "sparse.pt")
    (tmp_path / "old").mkdir()
    for name in ("model.pt", "latest.pt", "array.npy", "log.txt", "old/model.pt"):
        (tmp_path / name).write_text("before")
    safetensors.torch.save_file({"w": torch.tensor([7.0])}, tmp_path / "model.safetensors")
    before = contents(tmp_path)

    done = preflight(*flags, "--shapes-only", path.name, cwd=tmp_path)
    assert done.status == 1 and "Traceback" not in done.err, done.err
    assert re.search(f"FAIL on v5e-1{verdict} GiB of HBM", done.out)
    assert re.search(r"32\.00 GiB +8 +f32\[32768, 32768\] +0\.weight +train\.py:7 ", done.out)
    assert re.search(r"got placeholders:\n(.*\n)*.*f32\[\] +train\.py:10 ", done.out)
    assert "left as they were: model.pt" in done.out
    assert done.peak_mib < 2048
    assert contents(tmp_path) == before


def test_tiles_can_make_a_job_too_large_and_an_exception_keeps_its_traceback(uncompiled, tmp_path):
    source = """
        import torch
        x = torch.ones(33, 32, 32, 32, 32, 33, device="tpu")
        torch.tpu.synchronize()
        def helper():
            raise KeyError("the script's own")
        helper()
    """
    path = script(tmp_path, source)
    done = uncompiled("--json", "--shapes-only", path)
    report, memory = done.report, done.report["memory"]
    assert done.status == 1 and report["fits"] is False and report["compiles"] is None
    assert memory["tensor_peak_bytes"] < 5 * 2**30 and memory["peak_bytes"] == 33 * 2**29
    raised, too_large = report["problems"]
    assert "raised KeyError" in raised and "needs at least 16.50 GiB" in too_large
    assert re.findall(r'File "(.*)", line (\d+)', done.err) == [(str(path), "6"), (str(path), "5")]


@pytest.mark.libtpu
def test_a_refused_op_is_named(tmp_path):
    source = """
        import torch
        x = torch.ones(5, 5, 5).to("tpu") * 2
        y = x.cdouble().permute(2, 0, 1).contiguous()
        z = x + 1
        z.cpu()
    """
    path = script(tmp_path, source)
    done = preflight("--json", "--bundle", tmp_path / "bundle", path)
    assert done.status == 1 and not done.report["compiles"] and not (tmp_path / "bundle").exists()
    (refused,) = done.report["problems"]
    assert refused.startswith(f"view at {line_of(path, 'y =')}") and "does not compile" in refused


@pytest.mark.slow
@pytest.mark.parametrize(
    "source, problem",
    [
        ("import torch; torch.ones(3) + 1", "ran nothing on the tpu"),
        ("import os; os._exit(0)", "ended its process, with status 0"),
        ("import sys; sys.exit(3)", "exited with status 3"),
        ("import torch; torch.ones(2**33, device='tpu')", "GiB of HBM.* Pass --shapes-only"),
    ],
)
def test_failures_of_the_script(either, tmp_path, source, problem):
    done = either("--html", tmp_path / "page.html", script(tmp_path, source))
    assert done.status == 1 and re.search(f"FAIL on v5e-1(.*\n)+.*{problem}", done.out), done.out
    assert re.search(problem, read_page((tmp_path / "page.html").read_text())[1])


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize(
    "source, flags, problem",
    [
        (
            "import torch; x = torch.ones(2**16, 8, device='tpu'); (x @ x.T).sort()[0].cpu()",
            ["--shapes-only"],
            "does not fit in HBM",
        ),
        (
            "import torch\nwith torch.tpu.compiler.custom_compiler_options({'xla_tpu_no': 1}):\n"
            "  torch.ones(2, device='tpu').sum().item()",
            [],
            "The program of train.py:3 .* does not compile: .*xla_tpu_no",
        ),
    ],
)
def test_failures_of_a_compile(tmp_path, source, flags, problem):
    done = preflight("--json", *flags, script(tmp_path, source))
    assert done.status == 1 and re.search(problem, "\n".join(done.report["problems"]))


def test_a_wrong_command_says_what_would_be_right(tmp_path, monkeypatch, capsys):
    def message(*flags, target="v6e-8", path=__file__):
        command = ["torch-tpu", "preflight", "--target", target, *flags, path]
        monkeypatch.setattr("sys.argv", list(map(str, command)))
        with pytest.raises(SystemExit, match=r"^2$"):
            cli.main()
        return capsys.readouterr().err

    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.delenv("TPU_LIBRARY_PATH", raising=False)
    monkeypatch.setitem(_platform._PACKAGES, "tpu", (["absent"], "libtpu.so", ""))
    for target in ("v6e-3", "v9-8", ""):
        assert {"v4-8", "v5e-1", "v5p-8960", "v6e-256", "tpu7x-4"} <= {
            *message(target=target).split()
        }
    assert "There is no script" in message(path="absent.py")
    assert "--html takes the name of a file" in message("--html", tmp_path / "train.py")
    assert "not a folder" in message("--bundle", tmp_path / "absent" / "bundle")
    assert re.search("pip install 'libtpu>=0.0.42,<0.0.56'.* Or pass --no-compile", message())
    assert "Leave out --bundle, or" in message("--no-compile", "--bundle", tmp_path / "bundle")
    monkeypatch.setenv("TORCH_TPU_DUMP_DIR", __file__)
    assert "TORCH_TPU_DUMP_DIR must name a folder" in message("--no-compile")


@pytest.mark.slow
def test_a_bad_variable_is_no_failure_of_the_script(uncompiled, tmp_path):
    done = uncompiled(script(tmp_path, ""), TORCH_TPU_EAGER_MODE="bad")
    assert (done.status, done.out) == (2, "")
    assert done.err.startswith("torch-tpu preflight: TORCH_TPU_EAGER_MODE cannot be 'bad'")


@pytest.mark.slow
def test_a_broken_libtpu_names_the_ways_out(tmp_path):
    path = script(tmp_path, "")
    done = preflight(path, TPU_LIBRARY_PATH=path)
    assert done.status == 2 and re.search("check TPU_LIBRARY_PATH. Or pass --no-compile", done.err)


@pytest.mark.libtpu
def test_libtpu_has_every_target():
    for generation, facts in GENERATIONS.items():
        for target in (Slice(generation, shape) for shape in facts.shapes):
            each = 2 if generation == "tpu7x" else 1
            topology = targets.topology(target)
            assert topology.device_count() == each * target.chips and topology.kind() == facts.kind
            assert int(topology.attributes()["device_memory_bytes_limit"]) <= facts.hbm_bytes


@pytest.mark.parametrize("shape", [[1000, 3], [16, 64, 24], [16, 3, 32, 32], [130, 130], [5, 999]])
@pytest.mark.libtpu
def test_the_model_of_tiles_agrees_with_libtpu(shape):
    type = f"tensor<{'x'.join(map(str, shape))}xbf16>"
    padded = targets.analyse(f"func.func @main(%x: {type}) -> {type} {{ return %x : {type} }}")
    assert tiles.padded_bytes_of(f"bf16{shape}") == padded.arguments


@pytest.mark.parametrize(
    "type, padded",
    [
        ("f32[]", 128 * 4),
        ("i1[130]", 256),
        ("f32[0, 5]", 0),
        ("bf16[1000, 3]", 1024 * 4 * 2),
        ("complex<f32>[130, 130]", 256 * 136 * 8),
        ("f8E4M3FN[16, 64, 24]", 16 * 128 * 24),
    ],
)
def test_an_array_is_padded_in_its_best_layout(type, padded):
    assert tiles.padded_bytes_of(type) == padded
