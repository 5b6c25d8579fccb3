"""Backward for the loops of eager code, as loops that compute each round again.

PyTorch's own traces the body anew at each call. For `while_loop` it also keeps the state of every
round, which takes a host that knows how many there were.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._compile import _disable_dynamo

from .._capture import Function
from . import ops
from .body import Body, replacing

# How many states of a `while_loop` backward keeps at once. It computes the others again from those:
# about 2 more forward passes for 50 rounds, and 5 for 5,000.
_CHECKPOINTS = 12


def is_plain(value: object) -> bool:
    """False for a tensor that is being traced or transformed."""
    return not isinstance(value, Tensor) or not (
        torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python)
        or _functorch.is_functorch_wrapped_tensor(value)
        or _functorch.is_legacy_batchedtensor(value)
    )


def can_repeat(body: Body, arguments: Sequence[Any]) -> bool:
    """Whether the device can run it, and gets the same values when it does so again."""
    with torch.no_grad():
        region = body.region(arguments)
    return region is not None and not region.captured.is_random


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _pull_back(
    run: Function,
    arguments: Sequence[Any],
    wanted: Sequence[int],
    grads: Sequence[Tensor | None],
    keeps_graph: bool = False,
) -> list[Tensor]:
    """The gradients of the arguments at the `wanted` positions, given those of the results."""
    # A capture belongs to its thread.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        # One argument may be computed from another. No gradient passes between their views.
        inputs = [
            x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            for x in (arguments[i] for i in wanted)
        ]
        pairs = [
            (result, grad)
            for result, grad in zip(run(replacing(arguments, wanted, inputs)), grads, strict=True)
            if grad is not None and result.requires_grad
        ]
        if not pairs:
            return list(map(torch.zeros_like, inputs))
        results, given = zip(*pairs, strict=True)
        return list(
            torch.autograd.grad(
                results, inputs, given, create_graph=keeps_graph, materialize_grads=True
            )
        )


class _Loop:
    """A loop's arguments start with `carried` tensors of state, and so do its results."""

    body: Body
    carried: int

    def forward(self, arguments: list[Any]) -> tuple[list[Any], list[Tensor]]:
        """The results, and what backward needs besides the arguments."""
        raise NotImplementedError

    def backward(
        self, arguments: list[Any], kept: list[Tensor], wanted: list[int], grads: list[Any]
    ) -> list[Tensor]:
        """`wanted` has the positions of all the state's floats, and then any others."""
        raise NotImplementedError

    def from_host(self, arguments: list[Any]) -> list[Any]:
        """The results from plain ops, which have derivatives of every order."""
        raise NotImplementedError

    def __call__(self, *arguments: Any) -> list[Any]:
        apply: Callable[..., Any] = _Differentiated.apply
        return list(apply(self, *arguments))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: _Loop, *arguments: Any) -> tuple[Any, ...]:
        results, kept = loop.forward(list(arguments))
        ctx.loop = loop
        ctx.autocast = torch.get_autocast_dtype("tpu"), torch.is_autocast_enabled("tpu")
        ctx.tensors = [i for i, x in enumerate(arguments) if isinstance(x, Tensor)]
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in arguments]
        ctx.save_for_backward(*(arguments[i] for i in ctx.tensors), *kept)
        return tuple(results)

    @staticmethod
    @_disable_dynamo
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        loop, saved, count = ctx.loop, ctx.saved_tensors, len(ctx.tensors)
        arguments = replacing(ctx.numbers, ctx.tensors, saved[:count])
        needed = ctx.needs_input_grad[1:]
        wanted = [i for i, is_needed in enumerate(needed) if is_needed]
        with torch.autocast("tpu", *ctx.autocast):
            if torch.is_grad_enabled() or not all(map(is_plain, grads)):
                found = _pull_back(
                    loop.from_host, arguments, wanted, grads, torch.is_grad_enabled()
                )
            else:
                wanted = sorted({*wanted, *_floats_of(arguments[: loop.carried])})
                found = loop.backward(arguments, list(saved[count:]), wanted, list(grads))
        all_found = replacing([None] * len(needed), wanted, found)
        return None, *(
            x if is_needed else None for x, is_needed in zip(all_found, needed, strict=True)
        )


def _floats_of(values: Sequence[Any]) -> list[int]:
    return [i for i, value in enumerate(values) if _is_inexact(value)]


def _cut(values: Sequence[Any], *lengths: int) -> list[list[Any]]:
    """Parts of these lengths, and then the rest."""
    rest = iter(values)
    return [*([next(rest) for _ in range(length)] for length in lengths), list(rest)]


def _added(sums: Sequence[Tensor], terms: Sequence[Tensor]) -> list[Tensor]:
    return [total + term for total, term in zip(sums, terms, strict=True)]


class Scan(_Loop):
    """Keeps the state that each round starts from."""

    def __init__(self, body: Body, carried: int, sliced: int) -> None:
        self.body, self.carried, self._sliced = body, carried, sliced

    def from_host(self, arguments: list[Any]) -> list[Any]:
        state, sequences, others = _cut(arguments, self.carried, self._sliced)
        return ops.scan_from_host(self.body, state, sequences, others)

    def forward(self, arguments: list[Any]) -> tuple[list[Any], list[Tensor]]:
        def keeping_state(given: list[Any]) -> list[Any]:
            return [*self.body.run(given), *given[: self.carried]]

        state, sequences, others = _cut(arguments, self.carried, self._sliced)
        made = ops.scan(Body(keeping_state, True), state, sequences, others)
        results, kept = _cut(made, len(made) - self.carried)
        return results, kept

    def backward(
        self, arguments: list[Any], kept: list[Tensor], wanted: list[int], grads: list[Any]
    ) -> list[Tensor]:
        state, sequences, others = _cut(arguments, self.carried, self._sliced)
        floats, summed = _floats_of(state), [i for i in wanted if i >= len(state) + len(sequences)]
        outputs = [i for i in _floats_of(grads) if i >= len(state)]

        def step(given: list[Any]) -> list[Any]:
            by_state, sums, by_outputs, inputs = _cut(given, len(floats), len(summed), len(outputs))
            by_results = replacing([None] * len(grads), floats + outputs, by_state + by_outputs)
            found = _pull_back(self.body.run, inputs, wanted, by_results)
            by_state, by_elements, terms = _cut(
                found, len(floats), len(wanted) - len(floats) - len(summed)
            )
            return [*by_state, *_added(sums, terms), *by_elements]

        found = ops.scan(
            Body(step, True),
            [*(grads[i] for i in floats), *(torch.zeros_like(arguments[i]) for i in summed)],
            [*(grads[i] for i in outputs), *kept, *sequences],
            others,
            reverse=True,
        )
        by_state, sums, by_sequences = _cut(found, len(floats), len(summed))
        return [*by_state, *by_sequences, *sums]


class WhileLoop(_Loop):
    """Keeps only the number of rounds, so its memory does not depend on that."""

    def __init__(self, test: Body, body: Body, carried: int) -> None:
        self._test, self.body, self.carried = test, body, carried

    def from_host(self, arguments: list[Any]) -> list[Any]:
        state, others = _cut(arguments, self.carried)
        return ops.while_loop_from_host(self._test, self.body, state, others)

    def forward(self, arguments: list[Any]) -> tuple[list[Any], list[Tensor]]:
        state, others = _cut(arguments, self.carried)
        test = Body(lambda given: self._test.run(given[1:]), self._test.is_pure)
        body = Body(lambda given: [given[0] + 1, *self.body.run(given[1:])], True)
        rounds, *state = ops.while_loop(test, body, [_counter(state[0]), *state], others)
        return state, [rounds]

    def backward(
        self, arguments: list[Any], kept: list[Tensor], wanted: list[int], grads: list[Any]
    ) -> list[Tensor]:
        """Undoes the rounds from the last on, with a stack of earlier states and their rounds."""
        state, others = _cut(arguments, self.carried)
        floats, summed = _floats_of(state), [i for i in wanted if i >= len(state)]

        def undo(given: list[Any]) -> list[Any]:
            (left, top), stack, by_state, sums, others = _cut(
                given, 2, 1 + len(state), len(floats), len(summed)
            )
            top, *stack = self._pushing_until(left - 1, top, stack, others)
            by_results = replacing([None] * len(state), floats, by_state)
            inputs = [*_entry(stack, top)[1:], *others]
            by_state, terms = _cut(
                _pull_back(self.body.run, inputs, wanted, by_results), len(floats)
            )
            return [left - 1, top - 1, *stack, *by_state, *_added(sums, terms)]

        stack = [x.expand(_CHECKPOINTS, *x.shape) for x in (_counter(kept[0]), *state)]
        by_arguments = [
            *(grads[i] for i in floats),
            *(torch.zeros_like(arguments[i]) for i in summed),
        ]
        last = ops.while_loop(
            Body(lambda given: [given[0] > 0], True),
            Body(undo, True),
            [kept[0], _counter(kept[0]), *stack, *by_arguments],
            others,
        )
        return last[-len(wanted) :]

    def _pushing_until(
        self, goal: Tensor, top: Tensor, stack: list[Tensor], others: list[Any]
    ) -> list[Any]:
        """Returns the top and the stack, once the state that round `goal` starts from is on top."""

        def advance(given: list[Any]) -> list[Any]:
            (number,), state, (_stop, *others) = _cut(given, 1, self.carried)
            return [number + 1, *self.body.run([*state, *others])]

        def push(given: list[Any]) -> list[Any]:
            (top,), stack, (goal, *others) = _cut(given, 1, 1 + self.carried)
            entry = _entry(stack, top)
            # The fewer places are free, the further it goes. With one left it reaches the goal.
            stop = entry[0] + (3 * (goal - entry[0]) // (_CHECKPOINTS + 1 - top)).clamp(min=1)
            is_short = Body(lambda given: [given[0] < given[1 + self.carried]], True)
            entry = ops.while_loop(is_short, Body(advance, True), entry, [stop, *others])
            place = (top + 1)[None].long()
            pairs = zip(stack, entry, strict=True)
            return [top + 1, *(held.index_copy(0, place, x[None]) for held, x in pairs)]

        def is_before_goal(given: list[Any]) -> list[Any]:
            return [_entry(given[1:2], given[0])[0] < given[2 + self.carried]]

        return ops.while_loop(
            Body(is_before_goal, True), Body(push, True), [top, *stack], [goal, *others]
        )


def _counter(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.int32, device=like.device)


def _entry(stack: Sequence[Tensor], place: Tensor) -> list[Tensor]:
    return [held.index_select(0, place[None])[0] for held in stack]
