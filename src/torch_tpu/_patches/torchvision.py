"""Lets a torchvision that was built for CUDA be imported beside a torch that was not.

That is the usual pair on a TPU's host, and both serving engines need it.
"""

import sys

import torch

from .patch import Patch


def _declare_ops() -> None:
    """The import goes on to register rules for two of its native ops. They still cannot run."""
    for name in () if sys.modules["torchvision.extension"]._has_ops() else ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)


PATCHES = [
    Patch(
        "torchvision",
        "A torchvision that was built for CUDA can be imported beside a torch that was not",
        function=_declare_ops,
        after="torchvision.extension",
        checked_with="torchvision 0.28",
    )
]
