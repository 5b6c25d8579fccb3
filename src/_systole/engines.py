"""The entry points through which vLLM and SGLang find the "tpu" device."""

import importlib.metadata
import importlib.util
import os
import re


def _has_tpu() -> bool:
    import torch

    return hasattr(torch, "tpu") and bool(torch.tpu.is_available())


def _built_for_another_device(engine: str) -> bool:
    """An engine prefers an outside plugin to its own device, so the plugin has to stand back."""
    import torch

    try:
        installed = importlib.metadata.distribution(engine)
    except importlib.metadata.PackageNotFoundError:
        # It goes by another name, such as sglang-cpu.
        return True
    if re.search(r"cpu|cu\d|rocm|xpu", installed.version.partition("+")[2]):
        return True
    # The builds for CUDA that an index serves have no label, and can use nothing but a GPU.
    return torch.cuda.device_count() > 0 and _has_gpu_kernels(engine, installed)


def _has_gpu_kernels(engine: str, installed: importlib.metadata.Distribution) -> bool:
    if engine == "sglang":
        return importlib.util.find_spec("sgl_kernel") is not None
    return any(file.match("vllm/_C*.so") for file in installed.files or ())


def vllm_platform() -> str | None:
    # "empty" is how a vLLM without kernels is built, and names no device.
    asked = (os.environ.get("VLLM_TARGET_DEVICE") or "empty").lower()
    wanted = asked == "tpu" or (asked == "empty" and not _built_for_another_device("vllm"))
    return "torch_tpu.integrations._vllm.platform.TpuPlatform" if wanted and _has_tpu() else None


def sglang_platform() -> str | None:
    asked = os.environ.get("SGLANG_PLATFORM")
    wanted = asked == "torch_tpu" or not (asked or _built_for_another_device("sglang"))
    wanted = wanted and os.environ.get("SGLANG_USE_CPU_ENGINE") != "1"
    return "torch_tpu.integrations._sglang.platform:TpuPlatform" if wanted and _has_tpu() else None


def sglang_hooks() -> None:
    if sglang_platform():
        from torch_tpu._patches import on_request
        from torch_tpu.integrations._sglang import hooks

        on_request.SGLANG_HOOKS.apply(hooks.register)
