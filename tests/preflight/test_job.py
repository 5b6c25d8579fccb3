"""One training script: its report, its bundle, and how both compare with other runs of it."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from _systole.cache import entries
from tests.preflight.support import dumps_in, keys_in, line_of, preflight, read_page, run, script
from torch_tpu import _platform
from torch_tpu._preflight import page, wording

TRAINING = """
    import sys, torch
    model = torch.nn.Sequential()
    model.add_module("<i>layer", torch.nn.Linear(512, 1024))
    model.to("tpu", torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    narrow = torch.ones(32, 32, 32, 2).to("tpu") + 1  # </td><script>alert(1)</script>
    @torch.library.custom_op("test::host", mutates_args=(), device_types="cpu")
    def host(x: torch.Tensor) -> torch.Tensor:
        return x + 1
    host(torch.ones(3).to("tpu"))
    for rows in (64, 64, 64, 32, 32)[: int(sys.argv[1])]:
        x = torch.randn(rows, 512).to("tpu", torch.bfloat16)
        loss = model(x).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print("loss", loss.item())
    print("peak", torch.tpu.max_memory_allocated(), torch.tpu.get_device_name())
"""


# Of forward and of the weight's gradient, in the last step.
PRODUCT_FLOPS = 2 * (2 * 32 * 512 * 1024)


def check_findings(done, path):
    """Those that need no compile."""
    report, memory = done.report, done.report["memory"]

    def cited(rows, fragment):
        return [row for row in rows if row["line"].startswith(line_of(path, fragment))]

    assert done.status == 0 and report["passed"] and report["steps"] == 4
    assert "TPU v5 lite" in done.err
    # The weight, its gradient and its momentum take 1 MiB each.
    assert 3 * 2**20 < memory["fullest_launch"]["hbm_bytes"] <= memory["peak_bytes"] < 16 * 2**20
    (weight,) = cited(memory["largest_tensors"], "model.to")[:1]
    assert (weight["bytes"], weight["shaped_like"]) == (2**20, "<i>layer.weight")
    gradients = cited(memory["largest_tensors"], "loss = model(x)")
    assert any(row["type"] == "bf16[1024, 512]" for row in gradients)

    assert report["step_estimate"]["product_flops"] == PRODUCT_FLOPS
    assert report["step_estimate"]["product_seconds"] == pytest.approx(PRODUCT_FLOPS / 197e12)

    assert [row["op"] for row in cited(report["fallbacks"], "host(torch")] == ["test::host"]
    assert [row["count"] for row in cited(report["host_reads"], "loss.item()")] == [4]
    assert {row["step"] for row in report["recompiles"]} == {4}
    assert any("[32, 512]" in row["why"] for row in report["recompiles"])
    assert [row["fill"] for row in cited(report["wasteful_shapes"], "narrow =")] == [0.25]


def check_page(html, report):
    report["fallbacks"][0]["op"] = report["problems"] = report["notes"] = ["<u>op"]
    for tags, text in map(read_page, (html, page.render(report))):
        assert {"svg", "rect", "table"} <= tags and not tags & {"script", "b", "i", "u"}
        assert all(x in text for x in ("<b>train.py", "<i>layer.weight", "</td><script>alert(1)"))


def test_a_training_job_with_nothing_compiled(uncompiled, tmp_path):
    path, html = script(tmp_path, TRAINING, "<b>train.py"), tmp_path / "job.html"
    done = uncompiled("--json", "--html", html, path, 4, TORCH_TPU_DUMP_DIR=tmp_path / "dumps")
    check_findings(done, path)
    check_page(html.read_text(), done.report)
    assert "loss 1.0" not in done.err

    report, memory = done.report, done.report["memory"]
    assert report["version"] == 1 and report["no_compile"]
    assert memory["capacity_bytes"] == 16 * 2**30
    assert dumps_in(tmp_path / "dumps").keys() == {row["number"] for row in report["programs"]}
    costs = ["flops", "bytes_moved", "compute_seconds", "memory_seconds", "roofline_seconds"]
    sizes = ["argument_bytes", "result_bytes", "scratch_bytes", "code_bytes"]
    for part, unknown in [
        (report, ["compiles", "fits"]),
        (memory["fullest_launch"], ["scratch_bytes", "code_bytes"]),
        (report["step_estimate"], costs),
        *((row, [*costs, *sizes, "compile_cpu_seconds"]) for row in report["programs"]),
    ]:
        assert {part[name] for name in unknown} == {None}

    assert report["notes"][0].startswith("Nothing was compiled")
    for text in (wording.for_terminal(report), read_page(html.read_text())[1]):
        assert "PASS, with nothing compiled" in text and "libtpu compiled" not in text
        assert "scratch memory and code are not counted" in text
        assert re.search(r"Peak HBM *at least .* of the published 16.00 GiB", text)
        assert re.search(r"Lower bound *0.3407 us", text)


@pytest.mark.slow
def test_shapes_alone_give_a_real_runs_report_and_programs(uncompiled, tmp_path):
    path = script(tmp_path, TRAINING)
    real = uncompiled("--json", path, 4, TORCH_TPU_DUMP_DIR=tmp_path / "real")
    shapes = uncompiled("--json", "--shapes-only", path, 4, TORCH_TPU_DUMP_DIR=tmp_path / "shapes")
    check_findings(shapes, path)
    assert "loss 1.0" in shapes.err
    for part in ("memory", "programs", "step_estimate", "recompiles", "wasteful_shapes"):
        assert shapes.report[part] == real.report[part]
    assert dumps_in(tmp_path / "shapes") == dumps_in(tmp_path / "real") != {}
    plain = run(path, 4)
    assert f"peak {real.report['memory']['tensor_peak_bytes']} " in plain.out, plain.err


@pytest.fixture
def job(tmp_path_factory):
    """A preflight that computes and compiles, and all that it leaves."""
    folder = tmp_path_factory.mktemp("job")
    cpu = _platform.library_of("cpu")
    library, source = folder / "libtpu.so", Path(__file__).with_name("pretend_libtpu.c")
    include = Path(cpu).with_name("include")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{include}", source, "-o", library], check=True)
    libtpu = {"TPU_LIBRARY_PATH": library, "PRETEND_WITH": _platform.library_of("tpu")}

    path = script(folder, TRAINING, "<b>train.py")
    bundle, page = folder / "job.bundle", folder / "job.html"
    done = preflight("--json", "--html", page, "--bundle", bundle, path, 4, **libtpu)
    assert done.status == 0, done.out + done.err
    return SimpleNamespace(script=path, bundle=bundle, page=page, libtpu=libtpu, run=done)


def names_in(cache):
    return {path.name for path, _ in entries(cache)}


def check_libtpus_figures(report):
    assert report["compiles"] and report["fits"] and not report["no_compile"]
    assert 15 * 2**30 < report["memory"]["capacity_bytes"] <= 16 * 2**30
    step = report["step_estimate"]
    assert PRODUCT_FLOPS <= step["flops"] < 1.2 * PRODUCT_FLOPS
    assert step["bytes_moved"] > 4 * 2**20
    assert step["roofline_seconds"] >= step["bytes_moved"] / 0.82e12 * 0.999
    assert re.search(r"Roofline bound +estimated", wording.for_terminal(report))


def check_against_other_runs(job, cache, tmp_path):
    shapes = preflight(
        "--json", "--shapes-only", "--bundle", tmp_path / "shapes", job.script, 4, **job.libtpu
    )
    assert keys_in(tmp_path / "shapes") == keys_in(job.bundle)
    assert shapes.report["memory"] == job.run.report["memory"]
    assert "loss 1.0" in shapes.err and "loss 1.0" not in job.run.err

    # The runtime, believing that it has this TPU, fills a cache of its own.
    real = run(
        job.script,
        4,
        TORCH_TPU_PLATFORM="tpu",
        TORCH_TPU_CACHE_DIR=tmp_path / "real",
        PRETEND_WITH=_platform.library_of("cpu"),
        PRETEND_KIND=job.run.report["target"]["kind"],
    )
    assert f"peak {job.run.report['memory']['tensor_peak_bytes']} " in real.out, real.err
    imported = run("-m", "_systole.cli", "cache", "import", job.bundle, "--json")
    assert imported.status == 0 and imported.report["imported"] == len(keys_in(job.bundle)) >= 4
    assert names_in(cache) == names_in(tmp_path / "real")


@pytest.mark.libtpu
def test_a_training_job_with_libtpu(job, tmp_path, monkeypatch):
    """One test, so that parallel workers do not each run the job."""
    check_findings(job.run, job.script)
    check_libtpus_figures(job.run.report)
    check_page(job.page.read_text(), job.run.report)
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(job.libtpu["TPU_LIBRARY_PATH"]))
    check_against_other_runs(job, tmp_path / "cache", tmp_path)
