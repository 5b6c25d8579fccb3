"""Google's distribution has the same import name as ours."""

import functools
import importlib.metadata


@functools.cache
def refuse_googles_package() -> None:
    try:
        importlib.metadata.distribution("torch_tpu")
    except importlib.metadata.PackageNotFoundError:
        return
    raise ImportError(
        "Google's torch_tpu and Systole (torch-systole) are both installed, and they share the "
        "import name torch_tpu. Run `pip uninstall torch_tpu torch-systole`, then install one."
    )
