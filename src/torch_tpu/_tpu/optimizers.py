"""`torch.tpu.optimizers`: Google's optimizers, whose state is explicit, and their trainer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .. import _recovery

__all__ = ["AdamW", "Muon", "Optimizer", "Sgd", "SingleTraceTrainer"]

_ByName = dict[str, Tensor]


def _flat_names(model: nn.Module) -> dict[str, nn.Parameter]:
    weights = {name.replace(".", "_"): weight for name, weight in model.named_parameters()}
    if len(weights) < len(list(model.parameters())):
        raise ValueError("Two parameters' names differ only in '.' and '_'. Rename one of them.")
    return weights


@dataclasses.dataclass
class Optimizer:
    """It holds only its hyperparameters. `step` updates a group in place, and returns it."""

    @dataclasses.dataclass
    class ParamGroup:
        params: _ByName
        opt_steps: _ByName
        opt_state_m: _ByName
        opt_state_v: _ByName

    lr: float = 1e-3
    weight_decay: float = 0.0
    # What `opt_steps` holds before the first step.
    _FIRST_STEP: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        for name in ("lr", "weight_decay", "momentum", "eps"):
            if not getattr(self, name, 0) >= 0:
                raise ValueError(f"Invalid {name} value: {getattr(self, name)}")

    @property
    def defaults(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def init_param_group(self, params: Mapping[str, Tensor] | nn.Module) -> ParamGroup:
        named = _flat_names(params) if isinstance(params, nn.Module) else params
        group = self.ParamGroup({name: x.detach() for name, x in named.items()}, {}, {}, {})
        dtype = torch.bfloat16 if getattr(self, "use_bfloat16_moments", False) else None
        for name, weight in group.params.items():
            group.opt_steps[name] = torch.full((), self._FIRST_STEP, device=weight.device)
            for moments in (group.opt_state_m, group.opt_state_v)[: self._moment_count()]:
                moments[name] = torch.zeros_like(weight, dtype=dtype)
        return group

    @torch.no_grad()
    def step(self, param_group: ParamGroup, grads: Mapping[str, Tensor | None]) -> ParamGroup:
        for name, weight in param_group.params.items():
            if (gradient := grads.get(name)) is not None:
                moments = param_group.opt_state_m.get(name), param_group.opt_state_v.get(name)
                self._update(weight, gradient.to_dense(), param_group.opt_steps[name], *moments)
                param_group.opt_steps[name] += 1
        return param_group

    def __call__(self, param_group: ParamGroup, grads: Mapping[str, Tensor | None]) -> ParamGroup:
        return self.step(param_group, grads)

    def _moment_count(self) -> int:
        return 0

    def _update(self, weight: Tensor, gradient: Tensor, steps: Tensor, m: Any, v: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define step().")


pytree.register_dataclass(Optimizer.ParamGroup)


@dataclasses.dataclass
class AdamW(Optimizer):
    weight_decay: float = 1e-2
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    use_bfloat16_moments: bool = True
    # These three choose among PyTorch's loops, which XLA fuses alike.
    foreach: bool = False
    fused: bool = False
    capturable: bool = True
    _FIRST_STEP = 0.0

    def _moment_count(self) -> int:
        return 2

    def _update(self, weight: Tensor, gradient: Tensor, steps: Tensor, m: Any, v: Any) -> None:
        gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        mean = m.to(gradient.dtype).lerp(gradient, 1 - self.beta1)
        square = v.to(gradient.dtype).lerp(gradient.square(), 1 - self.beta2)
        spread = (square / (1 - self.beta2 ** (steps + 1))).sqrt() + self.eps
        change = mean / (1 - self.beta1 ** (steps + 1)) / spread + self.weight_decay * weight
        for tensor, value in ((weight, weight - self.lr * change), (m, mean), (v, square)):
            tensor.copy_(value)


@dataclasses.dataclass
class Sgd(Optimizer):
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    foreach: bool = False
    fused: bool = True

    def _moment_count(self) -> int:
        return int(self.momentum != 0)

    def _update(self, weight: Tensor, gradient: Tensor, steps: Tensor, m: Any, v: Any) -> None:
        change = gradient.add(weight, alpha=self.weight_decay)
        if m is not None:
            m.copy_(change.where(steps == 1, self.momentum * m + (1 - self.dampening) * change))
            change = change.add(m, alpha=self.momentum) if self.nesterov else m
        weight.sub_(change, alpha=self.lr)


@dataclasses.dataclass
class Muon(Optimizer):
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    use_bfloat16_moments: bool = False

    def _moment_count(self) -> int:
        return 1

    def _update(self, weight: Tensor, gradient: Tensor, steps: Tensor, m: Any, v: Any) -> None:
        from torch.optim._muon import muon

        options, wide = self.defaults, m.to(gradient.dtype)
        del options["use_bfloat16_moments"]
        muon([weight], [gradient], [wide], has_complex=False, **options)
        m.copy_(wide)


def _loss_of(output: Any) -> Tensor:
    """Its `loss`, or else the mean of its logits or of its first tensor."""
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    for candidate in (fields.get("loss"), fields.get("logits"), *pytree.tree_leaves(output)):
        if isinstance(candidate, Tensor):
            return candidate.mean()
    raise TypeError(f"The model's {type(output).__name__} has no loss. Pass compute_loss_fn.")


class SingleTraceTrainer:
    """Trains `model` in place. Fused mode already makes large programs, so it traces nothing.

    `compile_fn` and the examples therefore mean nothing here, and the inputs may change shape.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        compile_fn: object = None,
        compute_loss_fn: Callable[[nn.Module, Any, Any], Tensor] | None = None,
    ) -> None:
        self._model, self._optimizer, self._compute_loss = model, optimizer, compute_loss_fn
        self._weights = _flat_names(model)
        self.param_group: Any = optimizer.init_param_group(model) if optimizer else self._weights

    @property
    def params(self) -> _ByName:
        return {name: weight.detach() for name, weight in self._model.named_parameters()}

    def make_compiled_train_step(
        self, example_inputs: Any = None, example_targets: Any = None, compile_fn: object = None
    ) -> Callable[..., Tensor]:
        """It takes a tensor, a tuple or a dict. With targets, the loss is the squared error."""
        return self._step

    def _step(self, inputs: Any, targets: Tensor | None = None) -> Tensor:
        kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
        args = () if kwargs else tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,)
        self._model.zero_grad()
        if self._compute_loss:
            loss = self._compute_loss(self._model, args, kwargs)
        else:
            output = self._model(*args, **kwargs)
            loss = _loss_of(output) if targets is None else F.mse_loss(output, targets)
        loss.backward()
        if self._optimizer:
            gradients = {name: weight.grad for name, weight in self._weights.items()}
            with _recovery.transaction(_recovery.tensors_in(pytree.tree_leaves(self.param_group))):
                self.param_group = self._optimizer.step(self.param_group, gradients)
            self._model.zero_grad()
        return loss.detach()
