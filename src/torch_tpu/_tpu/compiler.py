"""`torch.tpu.compiler`."""

from .._xla_options import custom_compiler_options

__all__ = ["custom_compiler_options"]
