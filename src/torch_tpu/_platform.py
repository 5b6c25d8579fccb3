"""Chooses the PJRT plugin and the settings from the environment, without opening anything."""

import importlib.util
import math
import os
from pathlib import Path

import torch

from _systole import cache, host, variables
from _systole.chips import Slice, tpus_on_bus

from . import _C, _cuda_plugin, _libtpu, _settings, _xla_options
from ._distributed import launch
from ._patches import table

# A plugin for another CUDA than torch's would bring a second cuDNN under the same name.
_CUDA_MAJOR = (torch.version.cuda or "12").partition(".")[0]
_PACKAGES = {
    "cpu": (["xla_plugins.xla_cpu_pjrt"], "xla_cpu_pjrt.so", "xla-cpu-pjrt==0.0.1"),
    "tpu": (["libtpu"], "libtpu.so", f"'{_libtpu.REQUIREMENT}'"),
    "cuda": (
        [f"jax_plugins.xla_cuda{major}" for major in (_CUDA_MAJOR, 13, 12)],
        "xla_cuda_plugin.so",
        f"'jax-cuda{_CUDA_MAJOR}-plugin[with-cuda]>=0.10,<0.12'",
    ),
}
_SIMULATOR = Path(_C.__file__).with_name("simulator.pjrt.so")
_MOST_SIMULATED_DEVICES = 64
_CHOICES = f"{variables.PLATFORM.name} can be {variables.PLATFORM.values}."


def from_environment() -> _C.Platform:
    """A bad setting is kept as the platform's error, and raised when the device is first used."""
    platform = _C.Platform()
    platform.device_count = 1
    platform.advice = _CHOICES
    try:
        chips = _choose_plugin(platform)
        _apply_settings(platform)
        table.check_skipped_names()
        own = _xla_options.parsed(variables.CLIENT_OPTIONS.read())
        platform.client_options = {**platform.client_options, **own}
        if chips or not _settings.current().lowered_for.links_processes or variables.is_simulated():
            launch.configure(platform, chips)
    except (ValueError, OSError) as error:
        platform.error = str(error).encode(errors="replace").decode()
    return platform


def notice() -> str | None:
    if variables.PLATFORM.is_set() or tpus_on_bus():
        return None
    return (
        'Systole: no TPU was found, so "tpu" runs on XLA\'s CPU plugin. Set TORCH_TPU_PLATFORM=cpu '
        "to hide this notice, or TORCH_TPU_PLATFORM=none to remove the device."
    )


def library_of(name: str) -> str:
    if name == "tpu" and (path := variables.LIBTPU.read()):
        return path
    packages, file, requirement = _PACKAGES[name]
    for package in packages:
        try:
            spec = importlib.util.find_spec(package)
        except ImportError:
            continue
        for folder in (spec and spec.submodule_search_locations) or []:
            if Path(folder, file).exists():
                return str(Path(folder, file))
    raise ValueError(
        f"The {name} platform needs {file}, which is not installed. "
        f"Run `pip install {requirement}`. {_CHOICES}"
    )


def _choose_plugin(platform: _C.Platform) -> list[str]:
    """Returns the TPUs that it will drive."""
    asked = variables.PLATFORM.read()
    if variables.is_simulated():
        return _choose_simulator(platform, asked.partition(":")[2] if ":" in asked else None)
    chips = tpus_on_bus() if asked in ("", "tpu") else []
    name = asked or ("tpu" if chips else "cpu")
    if name in _PACKAGES:
        platform.library = library_of(name)
    elif Path(name).is_file():
        platform.library = str(Path(name).resolve())
        name = _C.Target.of_library(name).name
        if name == "simulated":
            raise ValueError("Choose the simulated TPU with TORCH_TPU_PLATFORM=simulated.")
        chips = tpus_on_bus()
    else:
        raise ValueError(
            f"TORCH_TPU_PLATFORM={name!r} is neither a platform nor a file. {_CHOICES}"
        )

    has_kernels = variables.CPU_KERNELS.read() and _C.is_cpu_plugin(platform.library)
    target = "plain_cpu" if name == "cpu" and not has_kernels else name
    more = _cuda_plugin.compiler_options(platform.library) if name == "cuda" else {}
    _xla_options.lower_for(_C.Target.named(target), **more)
    if name == "cpu":
        platform.device_count = variables.CPU_DEVICES.read()
        platform.client_options = {"cpu_device_count": platform.device_count}
    elif name == "cuda":
        _cuda_plugin.configure(platform)
    else:
        # Execute blocks at libtpu's limit on launches in flight, whose default is not published.
        platform.client_options = {"ml_framework_name": "PyTorch", "max_inflight_computations": 32}
        listing = "CHIPS" if os.environ.get("TPU_VISIBLE_CHIPS") else "DEVICES"
        platform.device_count = host.visible_devices(f"TPU_VISIBLE_{listing}", chips)
        if not chips:
            for variable, value in _libtpu.OFFLINE.items():
                os.environ.setdefault(variable, value)
            platform.advice = f"The PCI bus shows no TPU. {_CHOICES}"
    return chips if name == "tpu" else []


def _choose_simulator(platform: _C.Platform, target: str | None) -> list[str]:
    """Under a launcher, a slice that is named has a process for each device, as a real one has."""
    try:
        chips = Slice.named("v6e-1" if target is None else target)
    except ValueError as error:
        raise ValueError(f"TORCH_TPU_PLATFORM=simulated:{target} is unknown. {error}") from None
    joins_slice = target is not None and launch.is_launched()
    count = 1 if joins_slice else math.prod(chips.grid)
    if count > _MOST_SIMULATED_DEVICES:
        raise ValueError(
            f"TORCH_TPU_PLATFORM=simulated:{target} has {count} devices, and one process "
            f"simulates at most {_MOST_SIMULATED_DEVICES}. Choose a smaller slice, or check the "
            f"job with `torch-tpu preflight --target {target}`."
        )
    _xla_options.lower_for(_C.Target.named("tpu"))
    platform.library, platform.device_count = str(_SIMULATOR), count
    platform.client_options = {
        "cpu_library": library_of("cpu"),
        "cpu_device_count": count,
        "kind": chips.facts.kind,
        "hbm_bytes": chips.facts.hbm_bytes,
        "grid": list(chips.grid),
        **({"joins_slice": "yes"} if joins_slice else {}),
    }
    on_host = chips.chips_per_host * chips.facts.devices_per_chip
    return [chips.generation] * on_host if joins_slice else []


def _eager_mode() -> str:
    """Google's variables count unless ours is set."""
    blocks, fuses = variables.LAUNCH_BLOCKING.read(), variables.DEFER_AND_FUSE.read()
    if variables.EAGER_MODE.is_set() or (fuses and not blocks):
        return variables.EAGER_MODE.read()
    return "debug" if blocks else "strict"


def _apply_settings(platform: _C.Platform) -> None:
    _settings.assign(
        mode=_C.Mode.__members__[_eager_mode()],
        fallback=_C.FallbackPolicy.__members__[variables.FALLBACK.read()],
        dynamic_shapes=variables.DYNAMIC_SHAPES.read(),
        check_nan=variables.CHECK_NAN.read(),
        check_padding=variables.CHECK_PADDING.read(),
    )
    threads = variables.COMPILE_THREADS.read()
    platform.compile_threads = threads or host.compile_threads(launch.ranks_on_host())
    platform.cache_directory = os.fsencode(cache.folder() or "")
    platform.cache_limit = variables.CACHE_SIZE.read()
    if directory := variables.DUMP_DIR.read():
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"TORCH_TPU_DUMP_DIR must name a folder: {error}") from None
        _C.set_dump_directory(os.fsencode(Path(directory).resolve()))
