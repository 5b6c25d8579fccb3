"""What `cache import` refuses. It never looks into an executable, so these are made up."""

import json
import os
import random
import zipfile

import pytest

from _systole.cache import entries
from _systole.chips import Slice
from torch_tpu import _platform
from torch_tpu._preflight import bundle


def test_only_a_sound_bundle_for_this_host_fills_the_cache(tmp_path, monkeypatch):
    cache, made = tmp_path / "cache", tmp_path / "made"
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(cache))
    monkeypatch.setenv("TPU_LIBRARY_PATH", __file__)
    monkeypatch.setattr(bundle, "tpus_on_bus", list)
    with made.open("wb") as file:
        executables = {bytes([n]): random.Random(n).randbytes(20_000) for n in range(3)}
        bundle.write(file, Slice.named("v5e-1"), executables)

    def refused(path, reason, target=None):
        with pytest.raises(ValueError, match=reason):
            bundle.load(path, target)
        assert not entries(cache)

    def rewritten(extra=(), without="", **changes):
        with zipfile.ZipFile(made) as old, zipfile.ZipFile(tmp_path / "new", "w") as new:
            members = {name: old.read(name) for name in old.namelist() if name != without}
            members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
            for name, data in (members | dict(extra)).items():
                new.writestr(name, data)
        return tmp_path / "new"

    whole = made.read_bytes()
    late = len(whole) * 9 // 10
    for damaged in (b"", b"text", whole[:-30], whole[:late] + bytes(8) + whole[late + 8 :]):
        (tmp_path / "damaged").write_bytes(damaged)
        refused(tmp_path / "damaged", "is damaged or is no bundle")
    refused(rewritten(without="1.executable"), "is damaged")
    refused(rewritten(programs="many"), "no valid programs")
    refused(rewritten(version=2), "format version 2, and this Systole reads version 1")
    refused(made, "is for 'v5e-1', not v6e-8", "v6e-8")
    for name, value, reason in [
        ("TPU_LIBRARY_PATH", _platform.library_of("cpu"), "another libtpu"),
        ("TORCH_TPU_CACHE_SIZE", "10K", "Raise TORCH_TPU_CACHE_SIZE"),
        ("TORCH_TPU_CACHE_DIR", "none", "switched off"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            refused(made, reason)
    monkeypatch.setattr(bundle, "tpus_on_bus", lambda: ["v6e"])
    refused(made, "this host has v6e chips")

    monkeypatch.setattr(bundle, "tpus_on_bus", lambda: ["v5e"])
    outside = {"../escaped": b"x", str(tmp_path / "absolute"): b"x", "0.key": b"../../escaped"}
    bundle.load(rewritten(outside), "v5e-1")
    assert set(os.listdir(tmp_path)) == {"cache", "damaged", "made", "new"}
    assert len(entries(cache)) == len(os.listdir(cache)) == 3
