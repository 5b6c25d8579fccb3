"""Systole: the "tpu" device for PyTorch. Importing this loads it; the API is `torch.tpu`."""

import torch as _torch

from _systole import name_clash as _name_clash
from _systole import variables as _variables

__version__ = "0.1.0"
__all__: list[str] = []


def _load() -> None:
    from ._built_for import TORCH_VERSION

    _name_clash.refuse_googles_package()
    # A mismatched extension may load and then misbehave, so this comes first.
    if _torch.__version__.partition("+")[0] != TORCH_VERSION:
        raise ImportError(
            f"Systole was built for torch {TORCH_VERSION}, but torch {_torch.__version__} is "
            "installed. Rebuild it with `pip install --force-reinstall --no-deps --no-cache-dir .` "
            f"in its source folder, or install torch=={TORCH_VERSION}."
        )
    if (owner := _torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise ImportError(
            f"PyTorch has room for one outside device, and {owner!r} has taken it. Uninstall "
            "that backend, or set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and import torch_tpu."
        )
    from ._registration import register

    register()


if _variables.PLATFORM.read() != "none":
    _load()
