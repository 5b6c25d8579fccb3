"""A linear layer and its cross entropy, without the logits in memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _sums_like(input: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    picked = input.new_empty(input.size(0), dtype=torch.promote_types(input.dtype, torch.float32))
    return picked, torch.empty_like(picked)


def _gradients_like(_by_picked: Tensor, _by_total: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    input, weight, *_, with_weight = saved
    classes, features = weight.shape
    by_weight = weight.new_empty(classes if with_weight else 0, features)
    return input.new_empty(input.shape), by_weight, weight.new_empty(classes)


torch.library.impl("systole::linear_logits", "Meta", _sums_like)
torch.library.impl("systole::linear_logits_backward", "Meta", _gradients_like)


class _Logits(torch.autograd.Function):
    """For each row, its target's logit, and the log-sum-exp of all."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int
    ) -> tuple[Tensor, Tensor]:
        picked, log_total = torch.ops.systole.linear_logits(input, weight, bias, target, ignored)
        ctx.save_for_backward(input, weight, bias, target, log_total)
        ctx.with_weight = weight.requires_grad
        return picked, log_total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        by_input, by_weight, by_bias = torch.ops.systole.linear_logits_backward(
            *slopes, *ctx.saved_tensors, ctx.with_weight
        )
        by_bias = None if ctx.saved_tensors[2] is None else by_bias
        return by_input, by_weight if ctx.with_weight else None, by_bias, None, None


def _check(input: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor) -> None:
    if matrix.dim() != 2 or input.shape[-1:] != matrix.shape[1:] or matrix.size(0) == 0:
        raise RuntimeError(
            f"An input of sizes {list(input.shape)} needs a linear_weight of [classes, features], "
            f"but got {list(matrix.shape)}."
        )
    if bias is not None and bias.shape != matrix.shape[:1]:
        raise RuntimeError(f"Expected a bias of sizes [{len(matrix)}], but got {list(bias.shape)}.")
    if any(x.dtype != input.dtype for x in (matrix, bias) if x is not None):
        raise RuntimeError(f"Expected the weight and the bias to be {input.dtype}, like the input.")
    if target.dtype != torch.int64:
        raise RuntimeError(f"Expected the target to hold classes as int64, but got {target.dtype}.")
    if target.shape != input.shape[:-1]:
        raise ValueError(
            f"Expected a target of sizes {list(input.shape[:-1])}, but got {list(target.shape)}."
        )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy` of `linear`, for an input of [..., features] and classes of [...]."""
    matrix, bias, result_dtype = linear_weight, linear_bias, input.dtype
    if torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64:
        narrow, result_dtype = torch.get_autocast_dtype(input.device.type), torch.float32
        input, matrix = input.to(narrow), matrix.to(narrow)
        bias = None if bias is None else bias.to(narrow)
    _check(input, matrix, bias, target)
    rows, classes = input.reshape(target.numel(), input.size(-1)), target.flatten()
    if input.device.type != "tpu":
        logits = F.linear(rows, matrix, bias)
        loss = F.cross_entropy(
            logits, classes, weight, None, ignore_index, None, reduction, label_smoothing
        )
        return loss.view(target.shape) if reduction == "none" else loss
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    if weight is not None and weight.shape != matrix.shape[:1]:
        raise RuntimeError(f"Expected a weight for each of the {len(matrix)} classes.")

    picked, log_total = _Logits.apply(rows, matrix, bias, classes, ignore_index)
    counts = classes != ignore_index
    shares = counts if weight is None else weight[classes.where(counts, 0)] * counts
    losses: Tensor = (log_total - picked) * shares
    if label_smoothing:
        each = log_total.new_ones(len(matrix)) if weight is None else weight.to(log_total.dtype)
        # The weighted sum of a row's logits is one logit, of the weighted sum of the layer's rows.
        summed = (rows * (matrix * each.unsqueeze(1)).sum(0)).sum(1)
        summed = summed if bias is None else summed + (bias * each).sum()
        uniform = (log_total * each.sum() - summed) / len(matrix)
        losses = losses.lerp(uniform, label_smoothing)
    losses = losses.where(counts, 0)
    if reduction == "none":
        return losses.view(target.shape).to(result_dtype)
    return (losses.sum() / shares.sum() if reduction == "mean" else losses.sum()).to(result_dtype)
