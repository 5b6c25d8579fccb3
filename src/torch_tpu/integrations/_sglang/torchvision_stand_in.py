"""Lets SGLang import a torchvision that was built for CUDA, beside a torch that was not."""

import importlib.util
import sys
from pathlib import Path

import torch


def install() -> None:
    """torchvision's import needs two of its native ops to be declared. They still cannot run."""
    spec = None if "torchvision" in sys.modules else importlib.util.find_spec("torchvision")
    if spec is None or spec.origin is None:
        return
    try:
        for library in Path(spec.origin).parent.glob("_C*.so"):
            torch.ops.load_library(str(library))
    except OSError:
        for name in ("nms", "qnms"):
            if not hasattr(torch.ops.torchvision, name):
                torch.library.define(
                    f"torchvision::{name}",
                    "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
                )
