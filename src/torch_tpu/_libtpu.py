"""The versions of libtpu that we support, and the flags that each needs."""

import importlib.metadata
import os
import re
from collections.abc import Mapping

from _systole import variables

from ._settings import Option

REQUIREMENT = "libtpu>=0.0.42,<0.0.56"
_OLDEST, _FIRST_UNKNOWN = (0, 0, 42), (0, 0, 56)
# From this one on, a slice's workers listen on their host's name and ask for credentials.
_FIRST_WITH_HANDSHAKE = (0, 0, 48)
_NO_HANDSHAKE = "slicebuilder_use_insecure_grpc"
# With it, programs for a part of a slice have been reported to hang. JAX turns it on.
_NO_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier=false"

# libtpu asks the cloud's metadata server about its host unless it is told these.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

_ON_THE_TENSOR_CORE = (
    "xla_enable_async_all_gather",
    "xla_tpu_data_parallel_opt_different_sized_ops",
    "xla_tpu_enable_async_collective_fusion",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
    "xla_tpu_enable_async_collective_fusion_multiple_steps",
    "xla_tpu_enable_data_parallel_all_reduce_opt",
    "xla_tpu_overlap_compute_collective_tc",
)
_ON_THE_SPARSE_CORE = (
    "xla_tpu_enable_sparse_core_collective_offload_all_gather",
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce",
    "xla_tpu_enable_sparse_core_collective_offload_reduce_scatter",
)
_OVERLAP_OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["v4", "v5e", "v5p", "v6e"], _ON_THE_TENSOR_CORE),
    "tpu7x": _ON_THE_SPARSE_CORE,
}


def overlap_options(generation: str | None) -> dict[str, Option]:
    """With which a program's collectives run beside its compute."""
    names = _OVERLAP_OPTIONS.get(generation or "", ())
    # As text, which XLA parses for a flag of any type. Some of these have three values.
    return dict.fromkeys(names, "true")


def version() -> tuple[int, ...] | None:
    """None unless the plugin is pip's libtpu."""
    try:
        package = importlib.metadata.distribution("libtpu")
    except importlib.metadata.PackageNotFoundError:
        return None
    own = str(package.locate_file("libtpu/libtpu.so"))
    if variables.is_simulated() or variables.LIBTPU.read() not in ("", own):
        return None
    return tuple(map(int, re.findall(r"\d+", package.version)[:3]))


def check_version() -> None:
    if (found := version()) and not _OLDEST <= found < _FIRST_UNKNOWN:
        raise ValueError(
            f"libtpu {'.'.join(map(str, found))} is not supported. Run `pip install "
            f"'{REQUIREMENT}'`, or name a copy of its libtpu.so in TPU_LIBRARY_PATH to try it."
        )


def has_handshake() -> bool:
    return (version() or _FIRST_WITH_HANDSHAKE) >= _FIRST_WITH_HANDSHAKE


def set_flags() -> None:
    """For a process that only compiles, so that its programs have a real run's cache keys."""
    os.environ["LIBTPU_INIT_ARGS"] = init_args(os.environ, joins_slice=False)


def init_args(known: Mapping[str, str], joins_slice: bool) -> str:
    """The user's flags, and ours. Their own choice about the handshake stands."""
    given = known.get("LIBTPU_INIT_ARGS", "").split()
    flags = [flag for flag in given if "xla_tpu_use_enhanced_launch_barrier" not in flag]
    flags.append(_NO_LAUNCH_BARRIER)
    if joins_slice and has_handshake() and not any(_NO_HANDSHAKE in flag for flag in given):
        flags.append(f"--{_NO_HANDSHAKE}=true")
        # An older libtpu would exit at a flag that it lacks. Only the last such list counts.
        lists = [flag.partition("=")[2] for flag in given if flag.startswith("--undefok=")]
        flags.append("--undefok=" + ",".join([*lists, _NO_HANDSHAKE]))
    return " ".join(flags)
