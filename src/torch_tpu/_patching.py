"""Changes PyTorch and other libraries, so that one change that fails harms no other."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def apart(subject: str) -> Iterator[None]:
    """Turns an exception into a warning, since it would break an import that is not ours."""
    try:
        yield
    except Exception as error:
        message = f'Systole could not adapt {subject} to the "tpu" device: {error!r}'
        with warnings.catch_warnings():
            # Under `-W error` the warning would be raised after all.
            warnings.simplefilter("always")
            warnings.warn(message, stacklevel=1)


def after_import(name: str, patch: Callable[[Any], None]) -> None:
    """Patches a module now if it is imported, or else if it ever is. Importing can take seconds."""
    with apart(name):
        import wrapt

        wrapt.register_post_import_hook(apart(name)(patch), name)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the function that it replaces as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
