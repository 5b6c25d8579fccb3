"""What the plugins decide before an engine starts, which needs no engine."""

import importlib.metadata
import os

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from _systole import engines as entry_points
from torch_tpu._serving import configs, engines

from .support import LONGROPE


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(engine, version, files=""):
        folder = tmp_path / f"{engine}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {engine}\nVersion: {version}\n")
        (folder / "RECORD").write_text(files)
        monkeypatch.syspath_prepend(tmp_path)
        assert importlib.metadata.version(engine) == version

    for name in ("VLLM_TARGET_DEVICE", "SGLANG_PLATFORM", "SGLANG_USE_CPU_ENGINE"):
        monkeypatch.delenv(name, raising=False)
    return write


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("version", "ours"),
    [
        ("0.32.0", True),
        ("0.32.0+empty", True),
        ("0.32.0+cpu", False),
        ("0.40.1.dev3+g12ab.cpu", False),
        ("0.32.0+cu129", False),
        ("0.32.0+rocm720", False),
    ],
)
def test_an_engine_built_for_another_device_keeps_it(install, monkeypatch, engine, version, ours):
    install(engine, version)
    choose = getattr(entry_points, f"{engine}_platform")
    assert bool(choose()) == ours
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "tpu")
    monkeypatch.setenv("SGLANG_PLATFORM", "torch_tpu")
    assert choose()


@pytest.mark.parametrize("gpus", [0, 1])
def test_the_usual_wheel_keeps_a_gpu(install, tmp_path, monkeypatch, gpus):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/_C.abi3.so").touch()
    install("vllm", "0.32.0", "vllm/_C.abi3.so,,\n")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert bool(entry_points.vllm_platform()) == (gpus == 0)


def test_a_rank_keeps_to_loopback_unless_asked(monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_HOST_IP": "10.9.0.1", "GLOO_SOCKET_IFNAME": ""})
    engines.become_rank(0, 1)
    assert os.environ == {
        "VLLM_HOST_IP": "10.9.0.1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("mistral", {}, [20, 20]),
        ("mistral", {"sliding_window": None}, [0, 0]),
        ("qwen2", {}, [0, 0]),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, [0, 20]),
        ("gemma2", {}, [20, 0]),
        ("llama", {}, None),
    ],
)
def test_windows(kind, changes, expected):
    options = {"num_hidden_layers": 2, "sliding_window": 20} | changes
    assert configs.windows(transformers.AutoConfig.for_model(kind, **options)) == expected


def with_rope(rope):
    sizes = {"head_dim": 16, "max_position_embeddings": 512}
    return transformers.LlamaConfig(rope_parameters=dict(rope), **sizes)


@pytest.mark.parametrize(
    ("rope", "limit"), [(LONGROPE, 64), ({"rope_type": "dynamic", "factor": 4.0}, 512)]
)
def test_a_rope_that_changes_is_served_until_it_does(rope, limit):
    config, compute = with_rope(rope), ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    first, last, beyond = (compute(config, seq_len=n)[0] for n in (1, limit, limit + 1))
    assert first.equal(last) and not last.equal(beyond)
    assert configs.settle_rope(config, 2048, False, "--length") == limit
    assert configs.settle_rope(config, 50, True, "--length") == 50
    assert_close(compute(config, seq_len=limit)[0], first)
    with pytest.raises(NotImplementedError, match=f"--length {limit + 1} .* at most {limit}"):
        configs.settle_rope(config, limit + 1, True, "--length")


@pytest.mark.parametrize("scale", [{"factor": 3.0}, {"factor": 3.0, "attention_factor": 1.7}])
def test_longrope_with_one_set_of_factors_has_no_limit(scale):
    config = with_rope(LONGROPE | scale | {"short_factor": LONGROPE["long_factor"]})
    _, expected = ROPE_INIT_FUNCTIONS["longrope"](config)
    assert configs.settle_rope(config, 512, True, "--length") == 512
    assert config.rope_parameters["long_mscale"] == pytest.approx(expected)
