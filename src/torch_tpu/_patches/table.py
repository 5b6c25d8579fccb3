"""All of the patches. A test holds the table in docs/reference.md to this one."""

from _systole.variables import SKIP_PATCHES

from . import (
    accelerate,
    attention,
    compiling,
    control_flow,
    distributed,
    host_copies,
    on_request,
    profiling,
    safetensors,
    saving,
    torchao,
    torchvision,
    training,
    transformers,
    travel,
)
from .patch import When

PATCHES = [
    *host_copies.PATCHES,
    *training.PATCHES,
    *compiling.PATCHES,
    *control_flow.PATCHES,
    *attention.PATCHES,
    *travel.PATCHES,
    *profiling.PATCHES,
    *distributed.PATCHES,
    *saving.PATCHES,
    *safetensors.PATCHES,
    *accelerate.PATCHES,
    *transformers.PATCHES,
    *torchao.PATCHES,
    *torchvision.PATCHES,
    *on_request.PATCHES,
]


def schedule(when: When) -> None:
    for patch in PATCHES:
        if patch.when == when:
            patch.schedule()


def check_skipped_names() -> None:
    if unknown := set(SKIP_PATCHES.read()) - {patch.name for patch in PATCHES}:
        raise ValueError(
            f"{SKIP_PATCHES.name} names {min(unknown)!r}, which is no patch. "
            f"These are: {', '.join(patch.name for patch in PATCHES)}."
        )
