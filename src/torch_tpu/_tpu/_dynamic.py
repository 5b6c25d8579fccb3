"""Control over the sizes that vary. Without it, they are found and bounded automatically."""

import operator

import torch

from .. import _C, _settings


def mark_dynamic(tensor: torch.Tensor, dim: int, min: int = 0, max: int | None = None) -> None:
    """Says that this dimension will vary, so that even its first program serves other sizes.

    With `max`, one program serves all sizes up to it.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"mark_dynamic expects a tensor, not {type(tensor).__name__}")
    if tensor.device.type != "tpu":
        raise ValueError(f"The tensor is on {tensor.device}. Mark it after .to('tpu').")
    size = tensor.size(operator.index(dim))
    if max is not None and size > operator.index(max):
        raise ValueError(
            f"Dimension {dim} has size {size}, past its bound of {max}. Raise max, or leave it "
            "out for automatic bounds."
        )
    if size < operator.index(min):
        raise ValueError(f"Dimension {dim} has size {size}, below its bound of {min}. Lower min.")
    if not torch.compiler.is_compiling():
        _C.mark_dynamic(tensor, dim % tensor.dim(), max or 0)


class set_dynamic_shapes:
    """Switches bounded sizes on or off for all threads: for good, or for a `with` block."""

    def __init__(self, enabled: bool) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"set_dynamic_shapes expects True or False, not {enabled!r}")
        self._outside = _settings.current().dynamic_shapes
        self._block = _settings.Block(None, {"dynamic_shapes": enabled})
        try:
            _settings.assign(dynamic_shapes=enabled)
        except BaseException:
            _settings.assign(dynamic_shapes=self._outside)
            raise

    def __enter__(self) -> None:
        _settings.update({"dynamic_shapes": self._outside}, opening=self._block)

    def __exit__(self, *_exception: object) -> None:
        _settings.update({}, closing=self._block)
