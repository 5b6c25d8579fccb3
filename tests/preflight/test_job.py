"""One training script: its report, its bundle, and how both compare with other runs of it."""

import json
import os
import re
import zipfile
from html.parser import HTMLParser

import pytest

from _systole.cache import entries
from tests.preflight.support import keys_in, line_of, preflight, run
from torch_tpu import _platform
from torch_tpu._preflight import bundle, page, wording

pytestmark = pytest.mark.libtpu


@pytest.fixture
def cache(job, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(job.libtpu["TPU_LIBRARY_PATH"]))
    return tmp_path / "cache"


def names_in(cache):
    return {path.name for path, _ in entries(cache)}


def check_findings(job):
    report, memory = job.run.report, job.run.report["memory"]

    def cited(rows, fragment):
        return [row for row in rows if row["line"].startswith(line_of(job.script, fragment))]

    assert report["passed"] and report["compiles"] and report["fits"] and report["steps"] == 4
    assert "TPU v5 lite" in job.run.err
    assert 15 * 2**30 < memory["capacity_bytes"] <= 16 * 2**30
    # The weight, its gradient and its momentum take 1 MiB each.
    assert 3 * 2**20 < memory["fullest_launch"]["hbm_bytes"] <= memory["peak_bytes"] < 16 * 2**20
    (weight,) = cited(memory["largest_tensors"], "model.to")[:1]
    assert (weight["bytes"], weight["shaped_like"]) == (2**20, "<i>layer.weight")
    gradients = cited(memory["largest_tensors"], "loss = model(x)")
    assert any(row["type"] == "bf16[1024, 512]" for row in gradients)

    step, products = report["step_estimate"], 2 * (2 * 32 * 512 * 1024)
    assert products <= step["flops"] < 1.2 * products
    assert step["bytes_moved"] > 4 * 2**20
    assert step["roofline_seconds"] >= step["bytes_moved"] / 0.82e12 * 0.999

    assert [row["op"] for row in cited(report["fallbacks"], "host(torch")] == ["test::host"]
    assert [row["count"] for row in cited(report["host_reads"], "loss.item()")] == [4]
    assert {row["step"] for row in report["recompiles"]} == {4}
    assert any("[32, 512]" in row["why"] for row in report["recompiles"])
    assert [row["fill"] for row in cited(report["wasteful_shapes"], "narrow =")] == [0.25]
    assert re.search(r"Roofline bound +estimated", wording.for_terminal(report))


def check_page(job):
    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        def handle_data(self, data):
            texts.append(data)

    report = job.run.report
    report["fallbacks"][0]["op"] = report["problems"] = report["notes"] = ["<u>op"]
    for html in (job.page.read_text(), page.render(report)):
        tags, texts = set(), []
        Reader().feed(html)
        assert {"svg", "rect", "table"} <= tags and not tags & {"script", "b", "i", "u"}
        for name in ("<b>train.py", "<i>layer.weight", "</td><script>alert(1)"):
            assert name in "".join(texts)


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


def check_refusals(job, cache, tmp_path, monkeypatch):
    def refused(path, reason, target=None):
        with pytest.raises(ValueError, match=reason):
            bundle.load(path, target)
        assert not names_in(cache)

    def rewritten(extra=(), without="", **changes):
        with zipfile.ZipFile(job.bundle) as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
            members = {name: old.read(name) for name in old.namelist() if name != without}
            members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
            for name, data in (members | dict(extra)).items():
                new.writestr(name, data)
        return tmp_path / "new"

    whole = job.bundle.read_bytes()
    late = len(whole) * 9 // 10
    for damaged in (b"", b"text", whole[:-30], whole[:late] + bytes(8) + whole[late + 8 :]):
        (tmp_path / "damaged").write_bytes(damaged)
        refused(tmp_path / "damaged", "is damaged or is no bundle")
    refused(rewritten(without="1.executable"), "is damaged")
    refused(rewritten(programs="many"), "no valid programs")
    refused(rewritten(version=2), "format version 2, and this Systole reads version 1")
    refused(job.bundle, "is for 'v5e-1', not v6e-8", "v6e-8")
    for name, value, reason in [
        ("TPU_LIBRARY_PATH", _platform.library_of("cpu"), "another libtpu"),
        ("TORCH_TPU_CACHE_SIZE", "10K", "Raise TORCH_TPU_CACHE_SIZE"),
        ("TORCH_TPU_CACHE_DIR", "none", "switched off"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            refused(job.bundle, reason)
    monkeypatch.setattr(bundle, "tpus_on_bus", lambda: ["v6e"])
    refused(job.bundle, "this host has v6e chips")

    monkeypatch.setattr(bundle, "tpus_on_bus", lambda: ["v5e"])
    outside = {"../escaped": b"x", str(tmp_path / "absolute"): b"x", "0.key": b"../../escaped"}
    bundle.load(rewritten(outside), "v5e-1")
    assert set(os.listdir(tmp_path)) == {"cache", "damaged", "new"}
    assert names_in(cache) == set(os.listdir(cache))


def test_a_training_job(job, cache, tmp_path_factory, tmp_path, monkeypatch):
    """One test, so that parallel workers do not each run the job."""
    check_findings(job)
    check_page(job)
    check_refusals(job, cache, tmp_path, monkeypatch)
    for path in cache.iterdir():
        path.unlink()
    check_against_other_runs(job, cache, tmp_path_factory.mktemp("others"))
