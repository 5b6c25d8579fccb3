"""Makes a custom op of PyTorch's from an annotated JAX function."""

import functools
import inspect
import itertools
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.library import CustomOpDef

from .. import _C
from . import FUNCTIONS, OPS, WithStatics, calls, lowering, widths

# An op that is defined again must not find the programs of its old self.
_serials = itertools.count()


def _torch_annotation(annotation: Any) -> Any:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is jax.Array:
        return Tensor
    if origin in (typing.Union, types.UnionType) and jax.Array in parts:
        return Tensor | None if types.NoneType in parts else Tensor
    if origin is tuple and parts[1:] == (...,):
        return list[_torch_annotation(parts[0])]  # type: ignore[misc]
    if origin in (list, tuple, Sequence):
        return origin[tuple(map(_torch_annotation, parts))]
    return annotation


def _schema(name: str, function: Callable[..., Any]) -> str:
    signature = inspect.signature(function, eval_str=True)

    def prototype() -> None: ...

    prototype.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[
            parameter.replace(annotation=_torch_annotation(parameter.annotation))
            for parameter in signature.parameters.values()
        ],
        return_annotation=_torch_annotation(signature.return_annotation),
    )
    try:
        return torch.library.infer_schema(prototype, mutates_args=())
    except ValueError as error:
        raise ValueError(
            f"The jax_op {name} needs an annotation on its result and on every parameter: "
            f"jax.Array for an array, or the type of a static argument. {error}"
        ) from None


class _Operand:
    """Where an array goes among the static arguments."""

    def __repr__(self) -> str:
        return "array"


def _without_tensors(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return _Operand()
    if isinstance(value, list | tuple):
        return tuple(_without_tensors(part, tensors) for part in value)
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


def _tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    _without_tensors(value, tensors)
    return tensors


def _dtype_of(static: Any) -> object:
    """A static argument may be a dtype or its name, or an integer that needs 64 bits."""
    return torch.int64 if isinstance(static, int) and not -(2**31) <= static < 2**31 else static


class _JaxOp(CustomOpDef):
    def __init__(self, name: str, function: Callable[..., Any], donated: Sequence[int]) -> None:
        namespace, _, opname = name.partition("::")
        self._function, self._serial = function, next(_serials)
        schema = torch._C.parse_schema(name + _schema(name, function))
        results = [str(result.type) for result in schema.returns]
        self._returns_list = results == ["List[Tensor]"]
        self._result_count = len(results)
        if not self._returns_list and set(results) != {"Tensor"}:
            raise ValueError(f"The jax_op {name} must return an array, or a tuple or list of them.")
        arrays = {i: x.name for i, x in enumerate(schema.arguments) if "Tensor" in str(x.type)}
        if not set(donated) <= set(arrays):
            raise ValueError(
                f"donate_argnums is {donated}, but the arrays of {name} are at {list(arrays)}."
            )
        self._arrays = arrays
        self._donated = {position: arrays[position] for position in donated}
        super().__init__(namespace, opname, str(schema).removeprefix(name), self._run)
        self.register_kernel(None)(self._run)
        self.register_fake(self._run)
        self.register_autograd(self._backward, setup_context=self._save)
        OPS.add(name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph donates by itself whatever is no longer needed.
        if not self._donated or torch.compiler.is_compiling():
            return self._opoverload(*args, **kwargs)
        tensors = _tensors_in([*args, *kwargs.values()])
        needs_backward = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        is_traced = any(type(x) not in (Tensor, torch.nn.Parameter) for x in tensors)
        if needs_backward or is_traced:
            return self._opoverload(*args, **kwargs)
        donated = [args[i] if i < len(args) else kwargs.get(n) for i, n in self._donated.items()]
        results = []

        def run() -> list[Tensor]:
            results.append(self._opoverload(*args, **kwargs))
            return _tensors_in(results)

        _C.run_donating(self._qualname, _tensors_in(donated), run)
        return results[0]

    def _bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Tensor], str]:
        """The tensors, and the name of the function of them alone."""
        tensors: list[Tensor] = []
        statics = _without_tensors((args, list(kwargs.items())), tensors)
        # By repr, because 1, 1.0 and True are equal, as are the two zeros.
        function = f"{self._qualname}#{self._serial}{statics!r}"
        if function not in FUNCTIONS:
            bound = self._with_defaults(statics)
            dtypes = [_dtype_of(x) for x in jax.tree.leaves(list(bound.arguments.values()))]
            FUNCTIONS[function] = WithStatics(functools.partial(self._in_jax, bound), dtypes)
        return tensors, function

    def _with_defaults(self, statics: Any) -> inspect.BoundArguments:
        bound = inspect.signature(self._function).bind(*statics[0], **dict(statics[1]))
        bound.apply_defaults()
        for name, parameter in bound.signature.parameters.items():
            # Autograd fills in a default dtype as its number.
            if isinstance(parameter.default, torch.dtype) and type(bound.arguments[name]) is int:
                bound.arguments[name] = parameter.default
        return bound

    def _in_jax(self, bound: inspect.BoundArguments, *arrays: Any) -> list[Any]:
        remaining = iter(arrays)

        def filled(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(filled, value))
            if isinstance(value, torch.dtype):
                return lowering.jax_dtype(value)
            return next(remaining) if isinstance(value, _Operand) else value

        args = filled(bound.args)
        returned = self._function(*args, **{k: filled(v) for k, v in bound.kwargs.items()})
        is_many = isinstance(returned, list | tuple)
        results = list(returned) if is_many else [returned]
        fits = is_many if self._returns_list else len(results) == self._result_count
        if not fits or not all(hasattr(x, "dtype") for x in results):
            raise TypeError(
                f"The jax_op {self._qualname} returned {returned}, which does not fit its "
                f"annotation: {self._schema}"
            )
        return [widths.as_result(result) for result in results]

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        tensors, function = self._bind(args, kwargs)
        if not any(x.device.type == "tpu" for x in tensors):
            raise NotImplementedError(
                f'The jax_op {self._qualname} needs its inputs on the tpu. Use .to("tpu").'
            )
        results = calls.call(tensors, function)
        if self._returns_list:
            return results
        return results[0] if self._result_count == 1 else tuple(results)

    def _save(self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        calls.save(ctx, *self._bind(inputs, keyword_only_inputs or {}), _tensors_in(output))
        ctx.arguments = _without_tensors(inputs, [])

    def _backward(self, ctx: Any, *by_results: Any) -> tuple[Any, ...]:
        remaining = iter(calls.gradients(ctx, by_results[0] if self._returns_list else by_results))

        def gradient(argument: Any) -> Any:
            if isinstance(argument, tuple):
                return [gradient(part) for part in argument]
            return None if argument is None else next(remaining)

        given = ctx.arguments[: len(ctx.needs_input_grad)]
        return tuple(gradient(x) if i in self._arrays else None for i, x in enumerate(given))


def define(name: str, function: Callable[..., Any], donated: Sequence[int]) -> CustomOpDef:
    parts = name.split("::")
    if len(parts) != 2 or not all(part.isascii() and part.isidentifier() for part in parts):
        raise ValueError(f"A jax_op's name has the form 'library::op', which {name!r} has not.")
    return _JaxOp(name, function, donated)
