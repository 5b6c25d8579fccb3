"""Helion chooses its tiles for a chip."""

from ..._jax import loading


def get_tpu_device_name() -> str:
    loading.load()
    from ..._jax import lowering

    return lowering.chip_name()
