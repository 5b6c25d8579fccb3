"""Mixtures of experts, with fixed shapes. The work is that of the rows, not of all the experts."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .engines import refuse
from .weights import multiply

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def route(logits: Tensor, count: int, renormalizes: bool) -> tuple[Tensor, Tensor]:
    """The weights of each token's likeliest experts, and their numbers."""
    weights, experts = logits.float().softmax(1).topk(count)
    return weights / weights.sum(1, keepdim=True) if renormalizes else weights, experts


def mix(layer: nn.Module, x: Tensor, weights: Tensor, experts: Tensor, activation: str) -> Tensor:
    """Each rank has a part of every expert, and so gives a part of the sum."""
    refuse({f"experts with the activation {activation}": activation not in _ACTIVATIONS})
    chosen = experts.flatten().int()
    order = chosen.argsort(stable=True)
    numbers = torch.arange(
        len(layer.get_parameter("w2_weight")), dtype=torch.int32, device=x.device
    )
    ends = (chosen <= numbers[:, None]).sum(1, dtype=torch.int32)
    gate, up = multiply(x[order // experts.shape[1]], layer, "w13_weight", ends).chunk(2, 1)
    results = multiply(_ACTIVATIONS[activation](gate) * up, layer, "w2_weight", ends)
    by_token: Tensor = results[order.argsort()].unflatten(0, experts.shape)
    return (by_token * weights[..., None]).sum(1).to(x.dtype)
