"""One declared change to another library, and how it is checked and applied."""

import dataclasses
import enum
import functools
import inspect
import pkgutil
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import wrapt

from _systole.variables import SKIP_PATCHES

# It gets the function that it replaces as its first argument.
Wrapper = Callable[..., Any]


class When(enum.StrEnum):
    IMPORT = "from `import torch`"
    FIRST_USE = "from the device's first use"
    ON_REQUEST = "on request"


@dataclasses.dataclass
class Patch:
    """A target reads "module:Class.method(self, x, ...)", with the parameters that it must have.

    `...` stands for any others. Native code, which shows no parameters, has no parentheses.
    """

    name: str
    reason: str
    # By the target that each replaces.
    wrappers: Mapping[str, Wrapper] = dataclasses.field(default_factory=dict)
    # A change that is more than wrapping, and the targets that it relies on.
    function: Callable[[], object] | None = None
    needs: Sequence[str] = ()
    # The module whose import it waits for, if not that of its first target.
    after: str = ""
    when: When = When.IMPORT
    checked_with: str = "torch 2.13"
    state: str = dataclasses.field(default="not asked for", init=False)

    def apply(self, function: Callable[[], object] | None = None) -> None:
        """Raises, with nothing changed, if a target is not as declared."""
        if self.name in SKIP_PATCHES.read():
            self.state = "left off"
            return
        try:
            places = {target: _find(target) for target in (*self.wrappers, *self.needs)}
            for target, wrapper in self.wrappers.items():
                wrap(*places[target], wrapper)
            if change := function or self.function:
                change()
        except Exception as error:
            self.state = f"failed: {error!r}"
            raise RuntimeError(
                f"The patch {self.name}, which is for {self.checked_with}, failed with {error!r}. "
                f"{SKIP_PATCHES.name}={self.name} leaves it off."
            ) from error
        self.state = "applied"

    def schedule(self) -> None:
        """Applies it once its library is imported, which can take seconds and may never happen."""
        module = self.after or next(iter((*self.wrappers, *self.needs)), "torch").partition(":")[0]
        self.state = "left off" if self.name in SKIP_PATCHES.read() else f"waits for {module}"
        after_import(module, lambda _: self.apply())


def _find(target: str) -> tuple[Any, str]:
    """The target's owner, and its name there."""
    path, _, expected = target.removesuffix(")").partition("(")
    module, _, attribute = path.partition(":")
    inside, _, name = attribute.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{inside}")
    function = _function_at(owner, name)
    if expected:
        found = inspect.signature(function).parameters
        pattern = "".join(r"(\w+,)*" if x == "..." else f"{x}," for x in expected.split(", "))
        if not re.fullmatch(pattern, "".join(f"{x}," for x in found)):
            raise TypeError(f"{path} takes ({', '.join(found)}), and not ({expected})")
    return owner, name


def _function_at(owner: Any, name: str) -> Any:
    found = getattr(owner, name)
    return found.fget if isinstance(found, property) else found


def wrap(owner: Any, name: str, wrapper: Wrapper) -> None:
    """Replaces a function, a method, a static method or a read-only property."""
    original = _function_at(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    kind: Any = type(inspect.getattr_static(owner, name, None))
    setattr(owner, name, kind(wrapped) if kind in (property, staticmethod) else wrapped)


def after_import(module: str, change: Callable[[Any], None]) -> None:
    """Changes a module now, or when it is imported. A failure must not break that import."""

    def change_or_warn(imported: Any) -> None:
        try:
            change(imported)
        except Exception as error:
            message = f'Systole could not adapt {module} to the "tpu" device. {error}'
            with warnings.catch_warnings():
                # Under `-W error` the warning would be raised after all.
                warnings.simplefilter("always")
                warnings.warn(message, stacklevel=1)

    wrapt.register_post_import_hook(change_or_warn, module)
