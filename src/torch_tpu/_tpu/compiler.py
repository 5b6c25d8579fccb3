"""`torch.tpu.compiler`."""

from .._compiler import custom_compiler_options

__all__ = ["custom_compiler_options"]
