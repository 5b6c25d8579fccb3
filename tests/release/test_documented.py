"""The names, flags, variables and make targets in the docs of release 0.1.0 (commit 9a62320).

Users rely on these, so the lists only grow. The engines' own variables are in tests/serving.
"""

import argparse
import inspect
import operator
import pkgutil
import subprocess
import sys
import tomllib
import warnings

import pytest
import torch

from tests.distributed import test_launch
from tests.distributed.ranks import alone
from tests.support import PROJECT, total

PYPROJECT = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]

IN_TORCH_TPU = """
    eager_mode set_eager_mode check_nan metrics explain forbid_compiles export_stablehlo
    EagerMode.DEFER_AND_FUSE EagerMode.DEFER_NEVER EagerMode.DEFER_NEVER_AND_LAUNCH_BLOCKING
    StableHLOModule mark_dynamic set_dynamic_shapes pallas.jax_op allow_excess_precision
    distributed.spmd_safe distributed.topology_aware_mesh distributed.set_tpu_launch_env
    precision Precision.DEFAULT Precision.HIGH Precision.HIGHEST compiler.custom_compiler_options
    is_available is_initialized init device_count current_device set_device device device_of
    get_device_name get_device_properties synchronize
    Stream Event stream StreamContext current_stream default_stream set_stream
    is_current_stream_capturing
    manual_seed manual_seed_all seed seed_all initial_seed default_generators
    get_rng_state get_rng_state_all set_rng_state set_rng_state_all
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_stats
    mem_get_info reset_peak_memory_stats reset_accumulated_memory_stats empty_cache
    set_per_process_memory_fraction OutOfMemoryError
    amp.autocast amp.GradScaler is_bf16_supported get_amp_supported_dtype
"""
ELSEWHERE = """
    torch:Tensor.tpu torch:Tensor.is_tpu torch.nn:Module.tpu torch.profiler:ProfilerActivity.TPU
    torch.tpu.pallas:jax_op torch_tpu.integrations.lightning:TPUAccelerator
    torch_tpu.integrations.torchtitan
"""
KEYWORDS = {
    "mark_dynamic": {"tensor", "dim", "min", "max"},
    "set_dynamic_shapes": {"enabled"},
    "pallas.jax_op": {"name", "fn", "donate_argnums"},
    "distributed.set_tpu_launch_env": {"nnodes", "nproc_per_node"},
}
METRICS = """
    compiles compile_seconds launches ops bytes_to_device bytes_from_device disk_hits fallbacks
"""


def test_names():
    for name in [*(f"torch:tpu.{name}" for name in IN_TORCH_TPU.split()), *ELSEWHERE.split()]:
        assert pkgutil.resolve_name(name) is not None, name
    for name, keywords in KEYWORDS.items():
        function = operator.attrgetter(name)(torch.tpu)
        assert keywords <= set(inspect.signature(function).parameters), name
    assert set(METRICS.split()) <= set(torch.tpu.metrics())


def test_names_that_other_programs_look_up():
    assert {"tpu", "pallas"} <= set(PYPROJECT["optional-dependencies"])
    for group, name in [
        ("torch_dynamo_backends", "tpu"),
        ("vllm.platform_plugins", "torch_tpu"),
        ("sglang.srt.platforms", "torch_tpu"),
    ]:
        assert callable(pkgutil.resolve_name(PYPROJECT["entry-points"][group][name]))
    benchmarks = pkgutil.resolve_name("benchmarks.__main__:NAMED")
    assert {"long_attention", "two_ranks", "large_worlds"} <= set(benchmarks)


COMMON = (
    "data --device tpu --mode strict --compile --dtype bfloat16 --steps 0 --batch 2 --lr 3e-4 "
    "--seed 1 --checkpoint run --save-every 5 --log-every 5"
)
SIZES = {
    "mingpt": "tiny 124m 1.5b",
    "llama": "tiny 135m 1b 8b",
    "qwen": "tiny tiny-moe 0.6b 8b 30b-a3b",
    "resnet": "tiny 18 50 152",
    "dlrm": "tiny kaggle terabyte",
    "unet": "tiny cifar celeba",
}
COMMANDS = [
    *(f"examples.{name}.train {COMMON} --model name" for name in SIZES),
    *(f"examples.{name}.train --size {size}" for name in SIZES for size in SIZES[name].split()),
    *(f"examples.{name}.train --prompt text" for name in ("mingpt", "llama", "qwen")),
    "examples.resnet.train --classify cat.jpg",
    f"examples.llama.train_sharded {COMMON} --tensor-parallel 2",
    f"examples.dlrm.train_sharded {COMMON}",
    "torch-tpu doctor --json",
    "torch-tpu cache --json",
    "torch-tpu cache prune --to 500M --json",
    "torch-tpu cache import job.bundle --target v6e-8 --json",
    "torch-tpu cache clear --json",
    "torch-tpu preflight --target v6e-8 --shapes-only --steps 3 --json --html report.html "
    "--bundle job.bundle train.py --lr 3e-4",
    "torch-tpu preflight --target v6e-8 --no-compile train.py",
    "tools.preflight_tables llama --no-compile",
    "tools.common_ops --shapes 16x512x1024 --dtypes bfloat16",
    "tools.preflight_tables llama",
    "tools.preflight_tables examples",
    "tests.conformance.__main__ gradient/linalg.*/float32 --fallbacks",
    "tests.conformance.__main__ --shard 1/4 --jobs 2 --resume outcomes.jsonl",
]


class Parsed(BaseException):
    """Stops a command once it has accepted its arguments."""


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.replace(COMMON, "..."))
def test_flags(monkeypatch, command):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        raise Parsed(parse(parser))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", command.split())
    # The commands change these as they start.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    with pytest.raises(Parsed):
        pkgutil.resolve_name(PYPROJECT["scripts"].get(sys.argv[0], f"{sys.argv[0]}:main"))()


def first_error(work=lambda: torch.ones(2, device="tpu").neg().cpu()):
    try:
        work()
    except RuntimeError as error:
        return str(error)
    return None


def settings():
    return torch.tpu.eager_mode.value, torch.tpu.check_nan, torch.tpu.device_count()


def programs_for_five_lengths():
    for length in range(17, 22):
        torch.ones(length).to("tpu").sin().cpu()
    return total("compiles")


def fallback():
    """Returns whether it raised, and whether it warned."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        error = first_error(lambda: torch.linalg.eig(torch.eye(2).to("tpu")))
    return error is not None, bool(caught)


@pytest.mark.parametrize(
    ("variable", "value", "probe", "effect"),
    [
        ("TORCH_TPU_EAGER_MODE", "strict", settings, ("strict", True, 2)),
        ("TORCH_TPU_DEFER_AND_FUSE", "0", settings, ("strict", True, 2)),
        ("TORCH_TPU_LAUNCH_BLOCKING", "1", settings, ("debug", True, 2)),
        ("TORCH_TPU_CHECK_NAN", "0", settings, ("fused", False, 2)),
        ("TORCH_TPU_CPU_DEVICES", "3", settings, ("fused", True, 3)),
        ("TORCH_TPU_DYNAMIC_SHAPES", "0", programs_for_five_lengths, 5),
        ("TORCH_TPU_FALLBACK", "error", fallback, (True, False)),
        ("TORCH_TPU_FALLBACK", "warn", fallback, (False, True)),
        ("TORCH_TPU_FALLBACK", "silent", fallback, (False, False)),
    ],
)
def test_a_variable_has_its_effect(variable, value, probe, effect):
    assert alone(probe, **{"TORCH_TPU_CPU_DEVICES": 2, variable: value}) == effect


@pytest.mark.parametrize(
    ("variable", "files"),
    [
        ("TORCH_TPU_DUMP_DIR", "*.mlir"),
        ("TORCH_TPU_CACHE_DIR", "*.program"),
        ("XDG_CACHE_HOME", "systole/*.program"),
    ],
)
def test_a_variable_names_a_folder(tmp_path, variable, files):
    cache = {"TORCH_TPU_CACHE_DIR": None} if variable == "XDG_CACHE_HOME" else {}
    assert alone(first_error, **cache, **{variable: tmp_path}) is None
    assert list(tmp_path.glob(files))


@pytest.mark.parametrize(
    "variables",
    [
        {"TORCH_TPU_PLATFORM": "bad_value"},
        {"TORCH_TPU_PLATFORM": "tpu", "TPU_LIBRARY_PATH": "/bad_value"},
        {"TORCH_TPU_COMPILER_OPTIONS": "bad_value=1"},
        {"TORCH_TPU_CACHE_SIZE": "bad_value"},
    ],
    ids=lambda variables: list(variables)[-1],
)
def test_a_bad_variable_is_refused(variables):
    assert "bad_value" in alone(first_error, **variables)


def test_the_variables_of_a_launch():
    """Those that tests/distributed/test_launch.py leaves out."""
    hosts = {"WORLD_SIZE": 16, "TPU_WORKER_HOSTNAMES": test_launch.hosts(4)}
    got = test_launch.variables(**hosts, TORCH_TPU_TOPOLOGY="2x8", TORCH_TPU_BASE_PORT=9000)
    assert (got["TPU_PROCESS_BOUNDS"], got["TPU_PROCESS_PORT"]) == ("2,8,1", "9002")


def test_the_python_to_build_against(python):
    script = [PROJECT / "tools/find_torch.py"]
    assert torch.__path__[0] in python(script, TORCH_TPU_BUILD_PYTHON=sys.executable)
    assert "No torch found" in python(script, status=1, TORCH_TPU_BUILD_PYTHON="false")


@pytest.mark.parametrize(
    ("arguments", "runs"),
    [
        ("setup TORCH=torch==2.14.1", "'torch==2.14.1'"),
        ("build", "cmake --build"),
        ("demo ARGS=book.txt", "examples/mingpt/train.py book.txt"),
        ("test TORCH_TPU_PLATFORM=tpu", "pytest -q -n 0"),
        ("test-serving", "-m 'engine and not slow'"),
        ("test-full", "-m tests.conformance"),
        ("lint", "mypy"),
        ("format", "clang-format -i"),
        ("bench ARGS=long_attention", "-m benchmarks long_attention"),
        ("bench-serving", "-m benchmarks serving_speed"),
        ("kernels TARGET=v5e-1", "build/kernels-v5e-1.bundle"),
        ("titan", "build/titan"),
        ("setup-vllm", ".venv-vllm"),
        ("setup-sglang", ".venv-sglang"),
        ("serve-vllm MODEL=name PORT=8001", "vllm serve 'name' --port 8001"),
        ("serve-sglang MODEL=name PORT=8001", "--model-path 'name' --port 8001"),
    ],
)
def test_make_targets(monkeypatch, arguments, runs):
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    command = ["make", "--dry-run", "--always-make", *arguments.split()]
    assert runs in subprocess.check_output(command, cwd=PROJECT, text=True)
