"""The checks of `optim_db`, and of the `_foreach` ops that optimizers are made of."""

import copy
import functools

import torch
from torch.testing._internal import common_methods_invocations as op_infos
from torch.testing._internal.common_optimizers import optim_db

from . import operators, tolerances
from .case import SEED, Case
from .compare import misses_of
from .transfer import to_host

FOREACH_FAMILIES = ("unary", "binary", "pointwise", "reduce", "other")


def _trained(info, options, device, dtype):
    source = torch.Generator().manual_seed(SEED)
    shapes = [(4, 3), (2, 5)]
    start, *targets = (
        [torch.randn(shape, generator=source).to(device, dtype) for shape in shapes]
        for _ in range(4)
    )
    parameters = [tensor.requires_grad_() for tensor in start]
    options = copy.deepcopy(options)
    if options.get("capturable") and isinstance(options.get("lr"), torch.Tensor):
        options["lr"] = options["lr"].to(device)
    if options.get("differentiable"):
        parameters = [parameter.clone() for parameter in parameters]
    optimizer = info.optim_cls(parameters, **options)

    def closure(target):
        loss = sum((p - t).square().sum() for p, t in zip(parameters, target, strict=True))
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = grad.to_sparse() if info.only_supports_sparse_grads else grad
        return loss

    for target in targets:
        optimizer.step(functools.partial(closure, target))
    return parameters


def steps(info, implementation, dtype, findings):
    """Each configuration that PyTorch lists for CUDA, against the plain loop on the CPU."""
    form = next((name for name, chosen in implementation.items() if chosen), None)
    tests = tolerances.OPTIMIZER.get(form, tolerances.PLAIN_OPTIMIZER)
    for entry in info.optim_inputs_func(device="cuda", dtype=dtype):
        options = entry.kwargs | implementation
        plain = entry.kwargs | dict.fromkeys(options.keys() & {"capturable", "foreach"}, False)
        plain |= {"differentiable": True} if "differentiable" in options else {}
        has_tensors = any(
            isinstance(x, torch.Tensor) for x in (options.get("lr"), *options.get("betas", ()))
        )
        # PyTorch refuses this on CUDA too.
        if has_tensors and options.get("foreach") and not options.get("capturable"):
            continue
        findings.samples += 1
        with findings.at(options.__str__) as misses:
            misses += misses_of(
                to_host(_trained(info, options, "tpu", dtype)),
                to_host(_trained(info, plain, "cpu", dtype)),
                tolerances.declared(info, tests, dtype),
                lambda plain=plain: to_host(_trained(info, plain, "cpu", torch.float64)),
            )


def cases():
    for info in optim_db:
        implementations = {"": {"foreach": False} if "foreach" in info.supported_impls else {}}
        implementations |= {f".{name}": {name: True} for name in info.supported_impls}
        for suffix, implementation in implementations.items():
            check = functools.partial(steps, info, implementation, torch.float32)
            yield Case("optimizer", info.name + suffix, torch.float32, check)
    for family in FOREACH_FAMILIES:
        for op in getattr(op_infos, f"foreach_{family}_op_db"):
            for dtype in (torch.float32, torch.int64):
                yield Case("foreach", op.name, dtype, functools.partial(_foreach, op, dtype))


def _foreach(op, dtype, findings):
    variant = copy.copy(op)
    variant.op = op.method_variant or op.inplace_variant
    variant.sample_inputs = functools.partial(op.sample_inputs, num_input_tensors=[2])
    operators.forward(variant, dtype, findings, count=4)
