"""The entry points through which vLLM and SGLang find the "tpu" device.

They stand outside `torch_tpu`, because importing that package would load the device on a machine
where `import torch` has left it out.
"""

from __future__ import annotations

import os


def _has_tpu() -> bool:
    import torch

    return hasattr(torch, "tpu") and bool(torch.tpu.is_available())


def vllm_platform() -> str | None:
    # "empty" is how a vLLM without kernels is built, and names no device.
    wanted = (os.environ.get("VLLM_TARGET_DEVICE") or "tpu").lower() in ("tpu", "empty")
    return "torch_tpu.integrations._vllm.platform.TpuPlatform" if wanted and _has_tpu() else None


def sglang_platform() -> str | None:
    wanted = os.environ.get("SGLANG_USE_CPU_ENGINE") != "1"
    return "torch_tpu.integrations._sglang.platform:TpuPlatform" if wanted and _has_tpu() else None


def sglang_hooks() -> None:
    if sglang_platform() and os.environ.get("SGLANG_PLATFORM") in (None, "", "torch_tpu"):
        from torch_tpu.integrations._sglang import hooks

        hooks.register()
